package examples

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// These tests need no Docker engine. docker-compose reads the file, and its
// commands, settings and health checks are then run as local processes, with
// only the addresses changed.

type service struct {
	Command     []string
	Environment map[string]string
	Deploy      struct{ Replicas int }
	Healthcheck struct{ Test []string }
	Ports       []struct {
		HostIP string `json:"host_ip"`
	}
	Volumes []struct{ Source string }
}

func readCompose(t *testing.T) map[string]service {
	var file struct{ Services map[string]service }
	require.NoError(t, json.Unmarshal([]byte(output(t, testenv.Tool(t, "docker-compose"),
		"--profile", "monitoring", "--profile", "payments", "config", "--format", "json")), &file))
	for name, s := range file.Services {
		for _, port := range s.Ports {
			assert.Equal(t, "127.0.0.1", port.HostIP, name)
		}
		for _, volume := range s.Volumes {
			assert.FileExists(t, volume.Source)
		}
	}
	return file.Services
}

func replaced(words []string, pairs ...string) (out []string) {
	for _, word := range words {
		out = append(out, strings.NewReplacer(pairs...).Replace(word))
	}
	return out
}

// up runs s's command with program, and waits for its health check.
func (s service) up(t *testing.T, program, addr string, pairs ...string) *testenv.Process {
	pairs = append(pairs, "0.0.0.0:8080", addr, "127.0.0.1:8080", addr)
	p := &testenv.Process{Path: program, Args: replaced(s.Command[1:], pairs...)}
	for name, value := range s.Environment {
		p.Env = append(p.Env, name+"="+value)
	}
	if check := replaced(s.Healthcheck.Test, pairs...); len(check) > 0 {
		p.Ready = func() error { // it is wget, whose last word is the URL
			_, err := get(check[len(check)-1])
			return err
		}
	}
	return testenv.Run(t, p)
}

func startRedis(t *testing.T, s service) *testenv.Redis {
	server := testenv.StartRedisWith(t, s.Command[0], s.Command[1:]...)
	check := replaced(s.Healthcheck.Test, "6379", testenv.Port(server.Addr))
	assert.Equal(t, "PONG\n", output(t, filepath.Join(filepath.Dir(server.Path), check[1]), check[2:]...))
	return server
}

func TestComposeDemoAndDashboard(t *testing.T) {
	t.Parallel()
	services := readCompose(t)
	redis := startRedis(t, services["redis"])
	assert.Equal(t, map[string]string{"appendonly": "yes"}, redis.Admin.ConfigGet(t.Context(), "appendonly").Val())
	assert.Equal(t, map[string]string{"maxmemory-policy": "noeviction"}, redis.Admin.ConfigGet(t.Context(), "maxmemory-policy").Val())
	check := replaced(services["rabbitmq"].Healthcheck.Test, "5672", testenv.Port(broker().Addr))
	diagnostics := exec.Command(filepath.Join(filepath.Dir(broker().Path), check[1]), check[2:]...)
	diagnostics.Env = append(os.Environ(), broker().Env...)
	require.NoError(t, diagnostics.Run())

	hosts := []string{"rabbitmq:5672", broker().Addr, "redis:6379", redis.Addr}
	var replicas []string
	for range services["consumer"].Deploy.Replicas {
		replicas = append(replicas, testenv.Addr(t))
		replica := services["consumer"].up(t, demo(), replicas[len(replicas)-1], hosts...)
		defer func() { assert.Zero(t, replica.Stop()) }()
	}
	require.Len(t, replicas, 2)
	prometheus := startPrometheus(t, replicas)

	sender := services["demo"].up(t, demo(), "", hosts...)
	require.Zero(t, sender.Wait(3*time.Minute), sender.Output())
	assertDemoTable(t, sender.Output())

	defer services["traffic"].up(t, demo(), "", hosts...).Kill()
	var dashboard struct {
		Templating struct {
			List []struct{ Name, Query string }
		}
		Panels []struct {
			Title   string
			Targets []struct{ Expr string }
		}
	}
	text, err := os.ReadFile("../deploy/grafana/dashboard.json")
	require.NoError(t, errors.Join(err, json.Unmarshal(text, &dashboard)))
	require.NotEmpty(t, dashboard.Panels)
	assert.Contains(t, dashboard.Templating.List, struct{ Name, Query string }{"namespace", "label_values(dedup_outcomes_total, dedup_namespace)"})
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			query := strings.NewReplacer("$namespace", "demo", "$__rate_interval", "1m").Replace(target.Expr)
			testenv.Await(t, time.Minute, "data for "+panel.Title, func() error {
				answer, err := get(prometheus + "/api/v1/query?query=" + url.QueryEscape(query))
				if err == nil && (!strings.Contains(answer, `"value"`) || strings.Contains(answer, "NaN")) {
					err = errors.New(answer)
				}
				return err
			})
		}
	}

	// An alert on a metric that does not exist never fires. The demo has no outbox.
	rules, err := os.ReadFile("../deploy/alerts.yml")
	require.NoError(t, err)
	names, err := get(prometheus + "/api/v1/label/__name__/values")
	require.NoError(t, err)
	for _, name := range regexp.MustCompile(`dedup_\w+`).FindAllString(string(rules), -1) {
		if name != "dedup_namespace" && !strings.HasPrefix(name, "dedup_outbox_") {
			assert.Contains(t, names, strconv.Quote(name))
		}
	}
}

// startPrometheus adds a namespace label to each target, as a scrape in Kubernetes does.
func startPrometheus(t *testing.T, targets []string) string {
	addr, dir := testenv.Addr(t), t.TempDir()
	config := fmt.Sprintf("{global: {scrape_interval: 500ms}, scrape_configs: [{job_name: consumer, static_configs: [{labels: {namespace: prod}, targets: [%q, %q]}]}]}", targets[0], targets[1])
	require.NoError(t, os.WriteFile(dir+"/config.yml", []byte(config), 0o600))
	testenv.Run(t, &testenv.Process{Path: testenv.Tool(t, "prometheus"), Ready: testenv.Listening(addr), Args: []string{
		"--config.file", dir + "/config.yml", "--storage.tsdb.path", dir + "/data", "--web.listen-address", addr,
	}})
	return "http://" + addr
}

func TestAlertRules(t *testing.T) {
	t.Parallel()
	promtool := testenv.Tool(t, "promtool")
	assert.Contains(t, output(t, promtool, "check", "config", "deploy/prometheus.yml"), "13 rules found")
	assert.Contains(t, output(t, promtool, "test", "rules", "deploy/alerts_test.yml"), "SUCCESS")
}

// It is not parallel, so that it has the example's queues to itself.
func TestComposePayments(t *testing.T) {
	services, program := readCompose(t), testenv.Build(t, "./examples/payments")
	database := testdb.Postgres().Create(t)
	testdb.Exec(t, database.Open(t, 1), "CREATE USER shop SUPERUSER", "CREATE DATABASE shop")
	shop, provider := testenv.Addr(t), testenv.Addr(t)
	hosts := []string{
		"rabbitmq:5672", broker().Addr, "redis:6379", startRedis(t, services["redis"]).Addr,
		"postgres:5432", database.Addr, "provider:8080", provider, "payments:8080", shop,
	}
	services["provider"].up(t, program, provider, hosts...)
	p := services["payments"].up(t, program, shop, hosts...)

	c := customer{t: t, name: "ann", url: "http://" + shop}
	c.awaitState(c.order("1", "A1", "book"), "paid")
	assert.Zero(t, p.Stop())
}

func get(url string) (string, error) {
	r, _ := http.NewRequest(http.MethodGet, url, nil)
	answer, err := send(r)
	if err == nil && answer.status != http.StatusOK {
		err = fmt.Errorf("status %d: %s", answer.status, answer.body)
	}
	return answer.body, err
}
