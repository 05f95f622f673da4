CREATE TABLE IF NOT EXISTS dedup_records (
  id VARBINARY(1040) NOT NULL PRIMARY KEY,
  stamp BIGINT NOT NULL,
  prior BIGINT NOT NULL,
  state SMALLINT NOT NULL,
  owner VARBINARY(16) NOT NULL,
  expires_at BIGINT NOT NULL,
  data MEDIUMBLOB NOT NULL,
  KEY dedup_records_expiry (expires_at)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC;

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT IGNORE INTO dedup_schema (name, version) VALUES ('dedup_records', 1);

CREATE TABLE IF NOT EXISTS dedup_inbox (
  id VARBINARY(1040) NOT NULL PRIMARY KEY,
  stamp BIGINT NOT NULL,
  expires_at BIGINT NOT NULL,
  data MEDIUMBLOB NOT NULL,
  KEY dedup_inbox_expiry (expires_at)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC;

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT IGNORE INTO dedup_schema (name, version) VALUES ('dedup_inbox', 1);
