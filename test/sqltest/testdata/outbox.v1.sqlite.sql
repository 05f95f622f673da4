CREATE TABLE IF NOT EXISTS dedup_outbox (
  seq INTEGER PRIMARY KEY AUTOINCREMENT,
  topic BLOB NOT NULL,
  stamp BIGINT NOT NULL,
  added_at BIGINT NOT NULL,
  size BIGINT NOT NULL,
  id BLOB NOT NULL,
  data BLOB NOT NULL
);

CREATE INDEX IF NOT EXISTS dedup_outbox_topic ON dedup_outbox (topic, seq);

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT INTO dedup_schema (name, version) VALUES ('dedup_outbox', 1) ON CONFLICT DO NOTHING;

CREATE TABLE IF NOT EXISTS dedup_outbox_leases (
  topic BLOB NOT NULL PRIMARY KEY,
  owner BIGINT NOT NULL,
  expires_at BIGINT NOT NULL,
  failures BIGINT NOT NULL,
  reason BLOB NOT NULL
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT INTO dedup_schema (name, version) VALUES ('dedup_outbox_leases', 1) ON CONFLICT DO NOTHING;
