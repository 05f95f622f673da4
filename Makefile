.PHONY: demo payments quick test lint soak versions fuzz bench chart

# The library, and the suites whose dependencies stay out of its go.mod.
MODULES = . test

# Compares no dedup, Watermill's Deduplicator and this library. Needs only Go.
demo:
	go run ./examples/demo

# Runs the payments example on private servers.
payments:
	go -C test run ./payments

# The packages whose tests start no server, for the edit loop.
quick:
	go test ./dedup $(addprefix ./dedup/,dedupotel dedupprom inbox memstore outbox sqlstore storetest token) \
		./consumer/consumertest ./examples/demo $(addprefix ./internal/,delayed policy record rediskey)
	go -C test test -count=1 ./newcomer -run Docs

# Installs any missing server, then runs every test. One package runs at a time,
# as they start servers and some tests hold leases of a second or two.
test:
	@for name in redis-server valkey-server rabbitmq-server postgres pgbouncer mariadbd mysqld prometheus docker-compose python3 php curl; do \
		scripts/tool $$name >/dev/null || exit; \
	done
	for module in $(MODULES); do go -C $$module build -race ./... || exit; done
	for module in $(MODULES); do go -C $$module test -race -count=1 -p 1 -parallel 8 -timeout 20m ./... || exit; done

lint:
	linter=$$(scripts/tool golangci-lint) && for module in $(MODULES); do \
		(cd $$module && "$$linter" run --build-tags soak ./...) || exit; \
	done

# The fault tests and Watermill's suite at full length.
soak:
	go -C test test -tags soak -count=1 -p 1 -parallel 4 -timeout 60m -v ./faults
	go -C test test -tags soak -count=1 -parallel 4 -timeout 20m ./pubsub
	go test -tags soak -count=1 -timeout 20m -v -run 'FiftyThousand|Runbook|DeadNode' ./cmd/dedupctl

# The tests on the oldest supported servers. Needs micromamba.
versions:
	DEDUP_VERSION_RABBITMQ_SERVER=3.10 DEDUP_VERSION_REDIS_SERVER=6.2 $(MAKE) test

fuzz:
	@git grep -oE '^func Fuzz\w+' -- '*_test.go' | while IFS=': ' read -r file _ name; do \
		go test -run '^$$' -fuzz "^$$name$$" -fuzztime $${FUZZTIME:-10s} "./$$(dirname $$file)" || exit; \
	done

# Every interface beside its baseline. ONLY=regexp picks rows.
bench:
	go -C test run ./bench -only '$(ONLY)'

# The rows of docs/performance.md, written there and to its chart.
chart:
	go -C test run ./bench -only '$(ONLY)' -write ../docs
