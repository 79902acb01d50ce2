-- The views are temporary, so that the file stays as it is. of_record gives an attribute of a race's `tuner.Record`.
-- Every computed column is cast. A filter's value arrives as text, and SQLite converts it only for a typed column.
-- Numbers are rounded only as a page shows them, so filters and downloads have the exact ones.

CREATE TEMP VIEW records AS
SELECT workload, races.device AS device,
  CAST(of_record(id, 'template') AS TEXT) AS winner,
  CAST(time_us AS REAL) AS time_us, baseline_us,
  CAST(baseline_us / time_us AS REAL) AS speedup,
  CAST((baseline_us - time_us) * count AS REAL) AS saved_us,
  CAST(nullif(flops, 0) / time_us / 1e6 AS REAL) AS tflops,
  CAST(max(1e8 * nullif(flops, 0) / flops_per_s, 1e8 * bytes_moved / bytes_per_s) / time_us AS REAL)
    AS percent_of_limit,
  CAST(of_record(id, 'state') AS TEXT) AS state,
  CAST(of_record(id, 'provisional') AS INTEGER) AS provisional,
  CAST(pinned AND withdrawn = '' AS INTEGER) AS pinned,
  withdrawn, count, trials,
  CAST(iif(of_record(id, 'template') = winner, winner_schedule, '{}') AS TEXT) AS schedule, label,
  CAST(substr(workload, 1, instr(workload, ':') - 1) AS TEXT) AS operator
FROM (SELECT *, of_record(id, 'time_us') AS time_us FROM newest_races) AS races
JOIN limits USING (device, arithmetic);

CREATE TEMP VIEW searches AS
SELECT workload, device, template,
  CAST(count(*) AS INTEGER) AS trials,
  CAST(sum(status != 'ok') AS INTEGER) AS failed,
  CAST(min(time_us) AS REAL) AS best_us,
  CAST(max(time_us) AS REAL) AS worst_us
FROM trials GROUP BY workload, device, template;

CREATE TEMP VIEW all_trials AS
SELECT workload, device, template, schedule, status, time_us, disturbed, log,
  CAST(substr(created_at, 1, 19) AS TEXT) AS created_at
FROM trials;

-- A record counts each schedule once, and only in the source that its template had at the race. It also leaves out
-- schedules that were no longer legal, which the file does not say, so the oldest beyond its count are left out here.
-- SQLite passes a filter on the workload down through windows, but would not through a GROUP BY among them.
CREATE TEMP VIEW record_trials AS
WITH earlier AS (
  SELECT trials.*, race.trials AS counted, first_value(trials.source_hash) OVER (
    PARTITION BY trials.workload, trials.device, trials.template ORDER BY trials.created_at DESC) AS raced_source
  FROM trials JOIN newest_races AS race USING (workload, device)
  WHERE trials.created_at <= race.created_at AND EXISTS (  -- or else it was merged here without its own
    SELECT 1 FROM trials AS own
    WHERE own.workload = race.workload AND own.device = race.device AND own.source_hash = race.source_hash)
), repeated AS (
  SELECT *, row_number() OVER (PARTITION BY workload, device, template, schedule ORDER BY created_at DESC) AS nth
  FROM earlier WHERE source_hash = raced_source
), ranked AS (
  SELECT *, row_number() OVER (PARTITION BY workload, device ORDER BY created_at DESC) AS place
  FROM repeated WHERE nth = 1
)
SELECT workload, device, template, schedule, status, time_us, disturbed, log,
  CAST(substr(created_at, 1, 19) AS TEXT) AS created_at
FROM ranked WHERE place <= counted;

CREATE TEMP VIEW timings AS
SELECT workload, device, template, schedule, time_us, disturbed, created_at FROM all_trials WHERE status = 'ok';

CREATE TEMP VIEW failures AS
SELECT workload, device, status, template, schedule, log, created_at FROM all_trials WHERE status != 'ok';

CREATE TEMP VIEW run_summaries AS
SELECT CAST(substr(runs.created_at, 1, 19) AS TEXT) AS started, command,
  CAST(coalesce(outcome, 'running or killed') AS TEXT) AS outcome,
  CAST((SELECT sum(value) FROM json_each(run_endings.seconds)) AS REAL) AS seconds,
  CAST(coalesce(trials, 0) AS INTEGER) AS trials,
  settings, failures, runs.id AS run
FROM runs
LEFT JOIN run_endings ON run_endings.run = runs.id
LEFT JOIN (SELECT run, count(*) AS trials FROM trials GROUP BY run) AS counted ON counted.run = runs.id;
