-- The views are temporary, so that the file stays as it is. of_record gives an attribute of a race's `tuner.Record`.
-- Every computed column is cast. A filter's value arrives as text, and SQLite converts it only for a typed column.

CREATE TEMP VIEW records AS
SELECT workload, races.device AS device,
  CAST(of_record(id, 'template') AS TEXT) AS winner,
  CAST(round(time_us, 3) AS REAL) AS time_us,
  CAST(round(baseline_us, 3) AS REAL) AS baseline_us,
  CAST(round(baseline_us / time_us, 3) AS REAL) AS speedup,
  CAST(round((baseline_us - time_us) * count, 1) AS REAL) AS saved_us,
  CAST(round(nullif(flops, 0) / time_us / 1e6, 4) AS REAL) AS tflops,
  CAST(round(1e8 * max(nullif(flops, 0) / flops_per_s, bytes_moved / bytes_per_s) / time_us, 1) AS REAL)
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
  CAST(round(min(time_us), 3) AS REAL) AS best_us,
  CAST(round(max(time_us), 3) AS REAL) AS worst_us
FROM trials GROUP BY workload, device, template;

CREATE TEMP VIEW all_trials AS
SELECT workload, device, template, schedule, status,
  CAST(round(time_us, 3) AS REAL) AS time_us, disturbed, log,
  CAST(substr(created_at, 1, 19) AS TEXT) AS created_at
FROM trials;

CREATE TEMP VIEW timings AS
SELECT workload, device, template, schedule, time_us, disturbed, created_at FROM all_trials WHERE status = 'ok';

CREATE TEMP VIEW failures AS
SELECT workload, device, status, template, schedule, log, created_at FROM all_trials WHERE status != 'ok';

CREATE TEMP VIEW run_summaries AS
SELECT CAST(substr(runs.created_at, 1, 19) AS TEXT) AS started, command,
  CAST(coalesce(outcome, 'running or killed') AS TEXT) AS outcome,
  CAST((SELECT round(sum(value), 1) FROM json_each(run_endings.seconds)) AS REAL) AS seconds,
  CAST(coalesce(trials, 0) AS INTEGER) AS trials,
  settings, failures, runs.id AS run
FROM runs
LEFT JOIN run_endings ON run_endings.run = runs.id
LEFT JOIN (SELECT run, count(*) AS trials FROM trials GROUP BY run) AS counted ON counted.run = runs.id;
