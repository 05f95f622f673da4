package newcomer

import (
	"archive/zip"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const (
	module  = "github.com/watermilldedup/watermill-dedup"
	version = "v0.0.1"
)

// shell runs commands in a folder, with more variables.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

func (s shell) run(program string, args ...string) string {
	s.t.Helper()
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = s.dir, append(os.Environ(), s.env...)
	out, err := cmd.CombinedOutput()
	require.NoError(s.t, err, "%s: %s", cmd, out)
	return string(out)
}

func write(t *testing.T, path, text string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

// release returns the working tree's files, by their paths in it.
func release(t *testing.T) map[string]string {
	tree := map[string]string{}
	for path, text := range files(t, "") {
		tree[strings.TrimPrefix(path, filepath.Clean(testenv.Root())+"/")] = text
	}
	// A module's archive leaves out the modules that are nested in it.
	maps.DeleteFunc(tree, func(path, _ string) bool { return path == ".git" || strings.HasPrefix(path, "test/") })
	return tree
}

// fromGit publishes the tree in a local repository, which git is told stands for
// the module's URL.
func fromGit(t *testing.T, tree map[string]string, proxies string) []string {
	repository := shell{t: t, dir: t.TempDir()}
	for path, text := range tree {
		write(t, filepath.Join(repository.dir, path), text)
	}
	for _, command := range []string{"init -q", "add -A", "-c user.name=test -c user.email=test@example.com commit -qm release", "tag " + version} {
		repository.run("git", strings.Fields(command)...)
	}
	return []string{
		"GOPROXY=" + proxies, "GONOPROXY=" + module, "GIT_ALLOW_PROTOCOL=file",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository.dir + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
	}
}

// fromZip publishes the tree as a module proxy would.
func fromZip(t *testing.T, tree map[string]string, proxies string) []string {
	proxy := t.TempDir()
	var archive strings.Builder
	entries := zip.NewWriter(&archive)
	for path, text := range tree {
		entry, err := entries.Create(module + "@" + version + "/" + path)
		require.NoError(t, err)
		_, err = entry.Write([]byte(text))
		require.NoError(t, err)
	}
	require.NoError(t, entries.Close())
	for name, text := range map[string]string{
		"list": version, version + ".mod": tree["go.mod"], version + ".zip": archive.String(), version + ".info": fmt.Sprintf(`{"Version":%q}`, version),
	} {
		write(t, filepath.Join(proxy, module, "@v", name), text)
	}
	return []string{"GOPROXY=file://" + proxy + "," + proxies}
}

// publishFunc makes a tree installable, and returns the variables with which Go finds it.
type publishFunc func(t *testing.T, tree map[string]string, proxies string) []string

// outsider returns a shell in an empty folder, from which the tree can be installed.
// Dependencies come from this machine's module cache, used as a proxy, so
// nothing is fetched and the made-up version stays out of the real cache.
func outsider(t *testing.T, tree map[string]string, publish publishFunc) shell {
	here := shell{t: t, dir: testenv.Root()}
	here.run("go", "mod", "download")
	proxies := "file://" + strings.TrimSpace(here.run("go", "env", "GOMODCACHE")) + "/cache/download"
	return shell{t, t.TempDir(), append(publish(t, tree, proxies),
		"GOMODCACHE="+t.TempDir(), "GOFLAGS=-modcacherw -trimpath -buildvcs=false", "GOSUMDB=off", "GOWORK=off")}
}

func TestInstallFromOutside(t *testing.T) {
	t.Parallel()
	tree := release(t)
	assert.NotRegexp(t, "porcupine|replace", tree["go.mod"], "what only the suites need stays in their module")

	for name, publish := range map[string]publishFunc{"git": fromGit, "zip": fromZip} {
		t.Run(name, func(t *testing.T) {
			user := outsider(t, tree, publish)
			write(t, filepath.Join(user.dir, "main.go"), tree["examples/router/main.go"])
			user.run("go", "mod", "init", "shop")
			user.run("go", "get", module+"@"+version)
			assert.Contains(t, user.run("go", "run", "-mod=mod", "."), "charged order-1\ncharged order-2\n")

			linked := user.run("go", "list", "-mod=mod", "-deps", module+"/dedup", module+"/dedup/redisstore")
			assert.NotRegexp(t, `(?m)amqp|^database/sql$|prometheus|opentelemetry`, linked)

			if name == "zip" {
				user.env = append(user.env, "GOBIN="+user.dir)
				user.run("go", "install", module+"/cmd/dedupctl@"+version)
				assert.Contains(t, user.run(filepath.Join(user.dir, "dedupctl"), "--help"), "dead replay")
			}
		})
	}
}
