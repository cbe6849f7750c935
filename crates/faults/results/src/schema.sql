-- See docs/formats.md. Values in `campaign` are JSON.
CREATE TABLE campaign (key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL) STRICT;

CREATE TABLE trials (
    trial         INTEGER PRIMARY KEY,
    id            TEXT NOT NULL,
    outcome       TEXT NOT NULL,
    kernel        TEXT NOT NULL,
    launch        INTEGER NOT NULL,
    block         INTEGER,
    thread        INTEGER,
    fired         INTEGER NOT NULL,
    ptx_line      INTEGER,
    instruction   TEXT,
    source_file   TEXT,
    source_line   INTEGER,
    width         INTEGER,
    value_before  TEXT,
    value_after   TEXT,
    elements      INTEGER NOT NULL,
    max_abs_error REAL,
    max_rel_error REAL,
    reason        TEXT,
    path          TEXT NOT NULL,
    checksum      INTEGER NOT NULL,
    layer         TEXT,
    buffer        TEXT,
    element       INTEGER,
    wrong_samples INTEGER
) STRICT;
