SELECT pg_advisory_xact_lock(1); -- instances may start together

CREATE TABLE IF NOT EXISTS stock (
  item TEXT PRIMARY KEY,
  quantity INT NOT NULL,
  version INT NOT NULL DEFAULT 0
);

CREATE TABLE IF NOT EXISTS orders (
  id BIGINT PRIMARY KEY,
  customer TEXT NOT NULL,
  number TEXT NOT NULL,
  item TEXT NOT NULL,
  state TEXT NOT NULL, -- sold_out, or pending and then cancelled, or paid and perhaps refunded
  UNIQUE (customer, number)
);

CREATE TABLE IF NOT EXISTS refunds (
  customer TEXT NOT NULL,
  number TEXT NOT NULL,
  order_id BIGINT NOT NULL REFERENCES orders,
  PRIMARY KEY (customer, number)
);

INSERT INTO stock (item, quantity) VALUES ('book', 1000), ('print', 5), ('yacht', 1) ON CONFLICT DO NOTHING;
