CREATE TABLE IF NOT EXISTS dedup_records (
  id BLOB NOT NULL PRIMARY KEY,
  stamp BIGINT NOT NULL,
  prior BIGINT NOT NULL,
  state SMALLINT NOT NULL,
  owner BLOB NOT NULL,
  expires_at BIGINT NOT NULL,
  data BLOB NOT NULL
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS dedup_records_expiry ON dedup_records (expires_at);

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT INTO dedup_schema (name, version) VALUES ('dedup_records', 1) ON CONFLICT DO NOTHING;

CREATE TABLE IF NOT EXISTS dedup_inbox (
  id BLOB NOT NULL PRIMARY KEY,
  stamp BIGINT NOT NULL,
  expires_at BIGINT NOT NULL,
  data BLOB NOT NULL
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS dedup_inbox_expiry ON dedup_inbox (expires_at);

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT INTO dedup_schema (name, version) VALUES ('dedup_inbox', 1) ON CONFLICT DO NOTHING;
