"""The file format. A released migration is never edited: a change to the format is a new one."""

import re
from typing import Any

APPLICATION_ID = 0x53544E52  # "STNR", in the file's header

_VERSION_1 = """
CREATE TABLE devices (id TEXT PRIMARY KEY, device TEXT NOT NULL, description TEXT NOT NULL);

CREATE TABLE runs (id TEXT PRIMARY KEY, command TEXT NOT NULL, settings TEXT NOT NULL, created_at TEXT NOT NULL);

CREATE TABLE run_endings (
  id TEXT PRIMARY KEY, run TEXT NOT NULL, outcome TEXT NOT NULL, seconds TEXT NOT NULL, failures TEXT NOT NULL,
  created_at TEXT NOT NULL
);

CREATE TABLE trials (
  id TEXT PRIMARY KEY, run TEXT NOT NULL, workload TEXT NOT NULL, device TEXT NOT NULL,
  template TEXT NOT NULL, schedule TEXT NOT NULL, status TEXT NOT NULL, time_us REAL, log TEXT NOT NULL,
  resources TEXT NOT NULL, source_hash TEXT NOT NULL, toolchain TEXT NOT NULL, timing_method INTEGER NOT NULL,
  created_at TEXT NOT NULL
);
CREATE INDEX trials_by_workload ON trials (workload, device);

CREATE TABLE races (
  id TEXT PRIMARY KEY, run TEXT NOT NULL, workload TEXT NOT NULL, device TEXT NOT NULL,
  winner TEXT NOT NULL, winner_schedule TEXT NOT NULL, template TEXT NOT NULL, schedule TEXT NOT NULL,
  own_us REAL NOT NULL, baseline TEXT NOT NULL, baseline_us REAL NOT NULL,
  speedup_low REAL NOT NULL, speedup_high REAL NOT NULL,
  own_best_us REAL NOT NULL, host_us REAL NOT NULL, baseline_host_us REAL NOT NULL, wins_eagerly INTEGER NOT NULL,
  trials INTEGER NOT NULL, finalists TEXT NOT NULL, count INTEGER NOT NULL, label TEXT NOT NULL,
  flops REAL NOT NULL, bytes_moved REAL NOT NULL, peak_flops_per_s REAL NOT NULL, peak_bytes_per_s REAL NOT NULL,
  notes TEXT NOT NULL, resources TEXT NOT NULL,
  source_hash TEXT NOT NULL, toolchain TEXT NOT NULL, timing_method INTEGER NOT NULL, created_at TEXT NOT NULL
);
CREATE INDEX races_by_workload ON races (workload, device, created_at, id);

CREATE TABLE verdicts (
  id TEXT PRIMARY KEY, graph TEXT NOT NULL, race TEXT NOT NULL, workload TEXT NOT NULL, device TEXT NOT NULL,
  vetoed INTEGER NOT NULL, reason TEXT NOT NULL, created_at TEXT NOT NULL
);
CREATE INDEX verdicts_by_graph ON verdicts (graph);

CREATE VIEW newest_races AS
SELECT * FROM races WHERE NOT EXISTS (
  SELECT 1 FROM races AS later
  WHERE later.workload = races.workload AND later.device = races.device
    AND (later.created_at, later.id) > (races.created_at, races.id)
);
"""

# Version 1 let an own kernel be called grouped_matmul, and its template has the same name. That is a built-in operator
# now, so both get the prefix that marks such a kernel. added_in_version_2 is the function below.
_VERSION_2 = """
UPDATE trials SET workload = 'own.' || workload WHERE lower(workload) GLOB 'grouped_matmul:*';
UPDATE races SET workload = 'own.' || workload WHERE lower(workload) GLOB 'grouped_matmul:*';
UPDATE verdicts SET workload = 'own.' || workload WHERE lower(workload) GLOB 'grouped_matmul:*';
UPDATE trials SET template = 'own.' || template WHERE lower(template) = 'grouped_matmul';
UPDATE races SET
  template = 'own.' || template,
  winner = iif(winner = template, 'own.' || winner, winner),
  finalists = replace(finalists, '"template": "' || template, '"template": "own.' || template)
WHERE lower(template) = 'grouped_matmul';

ALTER TABLE trials ADD disturbed INTEGER NOT NULL DEFAULT 0;

ALTER TABLE races ADD arithmetic TEXT NOT NULL DEFAULT '';
ALTER TABLE races ADD baseline_best_us REAL NOT NULL DEFAULT 0;
ALTER TABLE races ADD disturbed INTEGER NOT NULL DEFAULT 0;
ALTER TABLE races ADD interrupted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE races ADD without_inductor INTEGER NOT NULL DEFAULT 0;
ALTER TABLE races ADD pinned INTEGER NOT NULL DEFAULT 0;
ALTER TABLE races ADD withdrawn TEXT NOT NULL DEFAULT '';
UPDATE races SET
  arithmetic = added_in_version_2('arithmetic', workload, notes),
  disturbed = added_in_version_2('disturbed', workload, notes),
  interrupted = added_in_version_2('interrupted', workload, notes),
  without_inductor = added_in_version_2('without_inductor', workload, notes),
  withdrawn = added_in_version_2('withdrawn', workload, notes);
CREATE INDEX pins_by_workload ON races (workload, device, pinned, created_at, id) WHERE pinned = 1;

CREATE TABLE forgets (
  id TEXT PRIMARY KEY, workload TEXT NOT NULL, device TEXT NOT NULL, race TEXT NOT NULL, created_at TEXT NOT NULL
);
CREATE INDEX forgets_by_workload ON forgets (workload, device);

CREATE TABLE models (
  id TEXT PRIMARY KEY, name TEXT NOT NULL, device TEXT NOT NULL, inputs TEXT NOT NULL, options TEXT NOT NULL,
  eager_us REAL, inductor_us REAL, tuned_us REAL, operators TEXT NOT NULL, created_at TEXT NOT NULL
);

CREATE VIEW unforgotten_races AS
SELECT * FROM races WHERE NOT EXISTS (
  SELECT 1 FROM forgets
  WHERE forgets.workload = races.workload AND forgets.device = races.device
    AND (forgets.race = races.id OR forgets.created_at >= races.created_at)
);

DROP VIEW IF EXISTS newest_races;
CREATE VIEW newest_races AS
SELECT * FROM races WHERE id = coalesce(
  (SELECT iif(withdrawn = '', id, NULL) FROM unforgotten_races AS pin
   WHERE pin.workload = races.workload AND pin.device = races.device AND pinned = 1
   ORDER BY created_at DESC, id DESC LIMIT 1),
  (SELECT id FROM unforgotten_races AS rival
   WHERE rival.workload = races.workload AND rival.device = races.device
   ORDER BY created_at DESC, id DESC LIMIT 1)
);

CREATE VIEW limits AS
SELECT device, arithmetic, max(peak_flops_per_s) AS flops_per_s,
  max(max(peak_bytes_per_s)) OVER (PARTITION BY device) AS bytes_per_s
FROM races GROUP BY device, arithmetic;
"""

# newest_races chooses the record once for each workload and device, at its latest race, and not once for each race.
_VERSION_3 = """
ALTER TABLE verdicts ADD template TEXT NOT NULL DEFAULT '';
ALTER TABLE verdicts ADD schedule TEXT NOT NULL DEFAULT '{}';

ALTER TABLE models ADD graphs TEXT NOT NULL DEFAULT '[]';
ALTER TABLE models ADD layer TEXT NOT NULL DEFAULT '[]';
ALTER TABLE models ADD layer_count INTEGER NOT NULL DEFAULT 0;

DROP INDEX IF EXISTS forgets_by_workload;
CREATE INDEX forgets_by_workload ON forgets (workload, device, created_at);
CREATE INDEX forgets_by_race ON forgets (race);
CREATE INDEX forgets_by_date ON forgets (created_at);
CREATE INDEX withdrawals_by_workload ON races (workload, device) WHERE withdrawn != '';

DROP VIEW IF EXISTS newest_races;
DROP VIEW IF EXISTS unforgotten_races;

CREATE VIEW dated_forgets AS
SELECT * FROM forgets WHERE NOT EXISTS (SELECT 1 FROM forgets AS correction WHERE correction.race = forgets.id);

CREATE VIEW unforgotten_races AS
SELECT * FROM races WHERE NOT EXISTS (SELECT 1 FROM forgets WHERE forgets.race = races.id) AND NOT EXISTS (
  SELECT 1 FROM dated_forgets AS later
  WHERE later.workload = races.workload AND later.device = races.device AND later.created_at >= races.created_at
);

CREATE VIEW withdrawals AS
SELECT * FROM races WHERE withdrawn != '' AND (
  withdrawn = 'wrong' OR EXISTS (SELECT 1 FROM unforgotten_races AS kept WHERE kept.id = races.id)
);

CREATE VIEW standing_races AS
SELECT * FROM unforgotten_races AS race WHERE withdrawn != '' OR NOT EXISTS (
  SELECT 1 FROM withdrawals AS ban
  WHERE ban.workload = race.workload AND ban.device = race.device
    AND ban.template = race.template AND ban.schedule = race.schedule AND ban.source_hash = race.source_hash
);

CREATE VIEW newest_races AS
SELECT record.* FROM races AS latest CROSS JOIN races AS record
WHERE latest.id = (
  SELECT id FROM races WHERE workload = latest.workload AND device = latest.device
  ORDER BY created_at DESC, id DESC LIMIT 1
) AND record.workload = latest.workload AND record.device = latest.device AND record.id = coalesce(
  (SELECT id FROM standing_races WHERE id = (
    SELECT id FROM unforgotten_races
    WHERE workload = latest.workload AND device = latest.device AND pinned = 1 AND withdrawn = ''
    ORDER BY created_at DESC, id DESC LIMIT 1)),
  (SELECT id FROM standing_races WHERE workload = latest.workload AND device = latest.device
   ORDER BY created_at DESC, id DESC LIMIT 1)
);
"""
_ADDED_IN_VERSION_3: dict[str, dict[str, Any]] = {
    "verdicts": {"template": "", "schedule": {}},
    "models": {"graphs": [], "layer": [], "layer_count": 0},
}

MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)  # the one at position n takes a file from version n to n + 1
VERSION = len(MIGRATIONS)


def added_in_version_2(workload: str, notes: str) -> dict[str, Any]:
    """The columns that a version-1 race lacks. Version 1 kept its flags as sentences among the notes."""
    dtype = re.search(r"[:,]dtype=(b?float\d+)\b", workload)
    withdrawal = re.search(r"withdrawn: a later check of the schedule ended as (wrong|crashed)", notes)
    return {
        "arithmetic": "tf32" if ",tf32=true" in workload else dtype[1] if dtype else "float32",
        "baseline_best_us": 0.0,
        "disturbed": "the device was disturbed in every attempt" in notes,
        "interrupted": "the race was cut short by an interruption" in notes,
        "without_inductor": "Inductor was not raced, for lack of time" in notes,
        "pinned": False,
        "withdrawn": withdrawal[1] if withdrawal else "",
    }


def _with_own_prefix(row: dict[str, Any]) -> dict[str, Any]:
    """Renames an own kernel called grouped_matmul. A malformed row is left to the checks that follow."""
    names = {key: str(row.get(key)).partition(":")[0].lower() for key in ("workload", "template", "winner")}
    renamed = row | {key: f"own.{row[key]}" for key, name in names.items() if name == "grouped_matmul"}
    if isinstance(finalists := row.get("finalists"), list):
        renamed["finalists"] = [_with_own_prefix(each) if isinstance(each, dict) else each for each in finalists]
    return renamed


def _upgraded_to_version_2(table: str, row: dict[str, Any]) -> dict[str, Any]:
    row = _with_own_prefix(row)
    if table == "races":
        return added_in_version_2(str(row.get("workload")), str(row.get("notes"))) | row
    return {"disturbed": False} | row if table == "trials" else row


def upgraded(table: str, row: dict[str, Any], version: int) -> dict[str, Any]:
    """Does for one row of an older export what the migrations do for a database."""
    if version < 2:
        row = _upgraded_to_version_2(table, row)
    return _ADDED_IN_VERSION_3.get(table, {}) | row if version < 3 else row
