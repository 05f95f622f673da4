.PHONY: demo payments test lint soak versions fuzz bench chart

# Compares no dedup, Watermill's Deduplicator and this library. Needs only Go.
demo:
	go run ./examples/demo

# Runs the payments example on private servers.
payments:
	go run ./internal/cmd/payments

# Installs any missing server, then runs every test. One package runs at a time,
# as they start servers and some tests hold leases of a second or two.
test:
	@for name in redis-server valkey-server rabbitmq-server postgres mariadbd mysqld prometheus docker-compose python3 php; do \
		scripts/tool $$name >/dev/null || exit; \
	done
	go build -race ./...
	go test -race -count=1 -p 1 -parallel 8 -timeout 20m ./...

lint:
	"$$(scripts/tool golangci-lint)" run --build-tags soak ./...

# The fault tests and Watermill's suite at full length.
soak:
	go test -tags soak -count=1 -p 1 -parallel 4 -timeout 60m -v ./internal/faults
	go test -tags soak -count=1 -parallel 4 -timeout 20m -run TestWatermillSuite ./consumer

# The tests on the oldest supported servers. Needs micromamba.
versions:
	DEDUP_VERSION_RABBITMQ_SERVER=3.10 DEDUP_VERSION_REDIS_SERVER=7.0 $(MAKE) test

fuzz:
	@git grep -oE '^func Fuzz\w+' -- '*_test.go' | while IFS=': ' read -r file _ name; do \
		go test -run '^$$' -fuzz "^$$name$$" -fuzztime $${FUZZTIME:-10s} "./$$(dirname $$file)" || exit; \
	done

# Every interface beside its baseline. ONLY=regexp picks rows.
bench:
	go run ./internal/bench -only '$(ONLY)'

# The same, written to docs/performance.md and its chart.
chart:
	go run ./internal/bench -only '$(ONLY)' -write docs
