package newcomer

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestOutboxAndItsMetricsCompileNoDriver(t *testing.T) {
	here := shell{t: t, dir: testenv.Root()}
	const drivers = `jackc|lib/pq|go-sql-driver|modernc`
	assert.NotRegexp(t, drivers+`|amqp|prometheus`, here.run("go", "list", "-deps", module+"/dedup/outbox"))
	assert.NotRegexp(t, drivers+`|internal/sqldb`, here.run("go", "list", "-deps", module+"/dedup/dedupprom"))
	assert.Regexp(t, drivers, here.run("go", "list", "-deps", module+"/dedup/pgxoutbox"))
}
