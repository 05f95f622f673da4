CREATE TABLE IF NOT EXISTS dedup_outbox (
  seq BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
  topic VARBINARY(255) NOT NULL,
  stamp BIGINT NOT NULL,
  added_at BIGINT NOT NULL,
  size BIGINT NOT NULL,
  id VARBINARY(255) NOT NULL,
  data LONGBLOB NOT NULL,
  KEY dedup_outbox_topic (topic, seq)
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC;

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT IGNORE INTO dedup_schema (name, version) VALUES ('dedup_outbox', 1);

CREATE TABLE IF NOT EXISTS dedup_outbox_leases (
  topic VARBINARY(255) NOT NULL PRIMARY KEY,
  owner BIGINT NOT NULL,
  expires_at BIGINT NOT NULL,
  failures BIGINT NOT NULL,
  reason VARBINARY(1000) NOT NULL
) ENGINE=InnoDB ROW_FORMAT=DYNAMIC;

CREATE TABLE IF NOT EXISTS dedup_schema (
  name VARCHAR(64) NOT NULL PRIMARY KEY,
  version INTEGER NOT NULL
);

INSERT IGNORE INTO dedup_schema (name, version) VALUES ('dedup_outbox_leases', 1);
