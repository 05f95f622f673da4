version: "2"

linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, gocritic, misspell, nolintlint, revive, rowserrcheck, unconvert]
  settings:
    depguard:
      rules:
        # A program that imports only these compiles no AMQP, SQL or telemetry code.
        core:
          list-mode: strict
          files:
            - "**/dedup/*.go"
            - "**/dedup/memstore/*.go"
            - "**/dedup/redisstore/*.go"
            - "**/internal/{delayed,record,redisinfo,rediskey,stableid,transition,usercode}/*.go"
            - "!$test"
          allow:
            - $gostd
            - github.com/ThreeDotsLabs/watermill/components/delay$
            - github.com/ThreeDotsLabs/watermill/message$
            - github.com/cenkalti/backoff/v5
            - github.com/google/uuid
            - github.com/hashicorp/golang-lru/v2
            - github.com/klauspost/compress/s2
            - github.com/redis/go-redis/v9$
            - github.com/dchest/siphash
            - github.com/tidwall/gjson
            - golang.org/x/text/encoding/unicode
            - golang.org/x/text/transform
            - golang.org/x/sync
            - golang.org/x/sys/cpu
            - golang.org/x/time/rate
            - github.com/watermilldedup/watermill-dedup/dedup$
            - github.com/watermilldedup/watermill-dedup/internal/delayed
            - github.com/watermilldedup/watermill-dedup/internal/record
            - github.com/watermilldedup/watermill-dedup/internal/redisinfo
            - github.com/watermilldedup/watermill-dedup/internal/rediskey
            - github.com/watermilldedup/watermill-dedup/internal/stableid
            - github.com/watermilldedup/watermill-dedup/internal/transition
            - github.com/watermilldedup/watermill-dedup/internal/usercode
          deny:
            - {pkg: database/sql, desc: SQL belongs in sqlstore and inbox}
        adapters:
          files: ["**/consumer/*.go", "**/publisher/*.go", "**/dedup/{deduphttp,token,dedupprom,dedupotel}/*.go", "!**/examples/**", "!$test"]
          deny:
            - {pkg: github.com/watermilldedup/watermill-dedup/dedup/memstore, desc: adapters import no store}
            - {pkg: github.com/watermilldedup/watermill-dedup/dedup/redisstore, desc: adapters import no store}
            - {pkg: github.com/watermilldedup/watermill-dedup/dedup/sqlstore, desc: adapters import no store}
        sql:
          files: ["**/dedup/{sqlstore,inbox}/*.go", "**/dedup/outbox/*.go", "**/internal/{outboxdb,relay}/*.go", "**/internal/{sqldb,inboxcore}/*.go", "!$test"]
          deny:
            - {pkg: github.com/jackc, desc: the user brings the driver}
            - {pkg: github.com/go-sql-driver, desc: the user brings the driver}
            - {pkg: modernc.org, desc: the user brings the driver}
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
