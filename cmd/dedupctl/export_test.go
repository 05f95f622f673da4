package main

import (
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// everything is a parked message with every property and every type of header.
func everything() rabbit.Parked {
	return rabbit.Parked{
		Stamp:   rabbit.Stamp{Nanos: 1798858800000000001, Nonce: 0xabc},
		History: rabbit.History{Attempts: 5, Returns: 2, Crashes: 1, Reason: "no account \x1b[2J\u009b", ParkedAt: night},
		Message: amqp.Delivery{
			MessageId: "order-1", Exchange: "shop", RoutingKey: "order.paid", Type: "paid", ContentType: "application/json", ContentEncoding: "identity",
			CorrelationId: "\xff\x00", ReplyTo: "replies", Expiration: "5000", UserId: "till", AppId: "checkout", Priority: 9,
			Timestamp: time.Unix(1798858800000, 0), // Some producers give milliseconds.
			Body:      []byte(`{"note":"<café> & 😀"}`),
			Headers: amqp.Table{
				"string": "text", "binary string": "\xfe", "bytes": []byte{0, 1}, "bool": true, "void": nil, "\xfd": "odd name", "base64:": "odd too",
				"int8": int8(-8), "int16": int16(-16), "int32": int32(-32), "int64": int64(math.MaxInt64),
				"uint8": uint8(8), "uint16": uint16(16), "uint32": uint32(math.MaxUint32), "float32": float32(0.1), "float64": 1e-300,
				"decimal": amqp.Decimal{Scale: 2, Value: 1250}, "time": time.Unix(1798858800, 0), "CC": []any{"audit"},
				"array": []any{"a", int32(1), []any{false}}, "table": amqp.Table{"int32": "not a number", "empty": amqp.Table{}},
			},
		},
	}
}

// Users keep these files, so every later release must read this one.
func TestGoldenExport(t *testing.T) {
	golden, err := os.ReadFile("testdata/export.v1.jsonl")
	require.NoError(t, err)
	binaryBody := rabbit.Parked{Message: amqp.Delivery{Body: []byte{0xff, 0}}}
	var written string
	var read []rabbit.Parked
	for _, p := range []rabbit.Parked{everything(), binaryBody} {
		line, err := encodeLine(p)
		require.NoError(t, err)
		written += line
	}
	for line := range strings.Lines(string(golden)) {
		p, err := decodeLine([]byte(line))
		require.NoError(t, err)
		read = append(read, p)
	}
	assert.Equal(t, string(golden), written)
	assert.Equal(t, []rabbit.Parked{everything(), binaryBody}, read)
}

func FuzzDecodeLine(f *testing.F) {
	line, _ := encodeLine(everything())
	f.Add(line)
	f.Add(`{"version":1,"headers":{"a":{"float64":"NaN"}},"body":""}`)
	f.Fuzz(func(t *testing.T, line string) {
		p, err := decodeLine([]byte(line))
		if err != nil {
			return
		}
		require.NoError(t, p.Message.Headers.Validate())
		written, err := encodeLine(p)
		require.NoError(t, err)
		again, err := decodeLine([]byte(written))
		require.NoError(t, err)
		require.Equal(t, fmt.Sprint(p.Message), fmt.Sprint(again.Message))
	})
}

func TestImportReadsWhatEditorsSave(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	line, err := encodeLine(everything())
	require.NoError(t, err)
	clean := line + line
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for name, content := range map[string]string{
		"clean": clean, "UTF-16": utf16, "byte order marks": "\ufeff" + line + "\ufeff" + line, "no last line end": strings.TrimSpace(clean),
		"a space in a time": strings.ReplaceAll(clean, "02T03", "02 03"),
		"CRLF":              strings.ReplaceAll(clean, "\n", "\r\n"), "CR": strings.ReplaceAll(clean, "\n", "\r"), "blank lines": "\n" + line + " \t\r\n\n" + line + "\n",
	} {
		cmd := r.command("import")
		cmd.Stdin = strings.NewReader(content)
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s: %s", name, out)
		require.Equal(t, "imported  2\n", string(out), name)
		for _, d := range broker().Take(t, r.dead, 2) {
			got := rabbit.Queues(r.queue).ReadParked(d)
			got.Stamp.Nonce = everything().Stamp.Nonce
			again, err := encodeLine(got)
			require.NoError(t, err)
			assert.Equal(t, line, again, name)
		}
	}
}

func TestDamagedImportChangesNothing(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids := r.park(0, 2)
	good := strings.ReplaceAll(r.do(0, "export"), "\n", "\r\n") + "\r\n"
	with := func(fields string) string { return `{"version":1,"body":"hunter2",` + fields + "}" }
	for want, line := range map[string]string{
		"breaks off":                    `{"version":1,"body":"hunter2`,
		"one object on one line":        with(`"type":"a"`) + with(`"type":"b"`),
		"not a JSON object":             `["hunter2"]`,
		"not UTF-8":                     with("\"type\":\"caf\xe9\""),
		"not from dead export":          `{"body":"hunter2"}`,
		"its version is 2":              `{"version":2,"new":1}`,
		`no "body"`:                     `{"version":1}`,
		`"body" must be a JSON string`:  `{"version":1,"body":{"card":"hunter2"}}`,
		`"Body" is given twice`:         with(`"Body":""`),
		`unknown field "routing-key"`:   with(`"routing-key":"a"`),
		`"priority" must be a whole`:    with(`"priority":256`),
		`"parked_at" must be`:           with(`"parked_at":"01/02/2027"`),
		`"stamp" must be`:               with(`"stamp":"7"`),
		`"n": a number or an object`:    with(`"headers":{"n":7}`),
		`"n": its value is not a valid`: with(`"headers":{"n":{"int8":"128"}}`),
		"nested over":                   with(`"headers":{"n":` + strings.Repeat("[", 99) + strings.Repeat("]", 99) + "}"),
		"its ID has 256 bytes":          with(`"message_id":"` + strings.Repeat("x", 256) + `"`),
		"frame_max":                     with(`"headers":{"n":"` + strings.Repeat("x", 200_000) + `"}`),
	} {
		out := r.do(exitUsage, "import", "--replace", writeFile(t, good+line))
		assert.Contains(t, out, "line 4: ")
		assert.Contains(t, out, want)
		assert.NotContains(t, out, "hunter2")
	}
	assert.Equal(t, ids, r.drain(r.dead))
}

// bodies empties a queue, and returns its messages' bodies.
func (r deadRig) bodies(queue string) (bodies []string) {
	for _, d := range broker().Take(r.t, queue, broker().Depth(r.t, queue)) {
		bodies = append(bodies, string(d.Body))
	}
	return bodies
}

func TestReplaceRefusesALineWithNoOriginal(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	r.park(0, 2)
	exported := r.do(0, "export")
	mended := func(body string) string {
		return writeFile(t, strings.ReplaceAll(exported, `"body":"order"`, `"body":"`+body+`"`))
	}
	r.do(0, "import", "--replace", mended("first try"))

	// The first try would stay beside the second, and the Guard would run only one of them.
	assert.Contains(t, r.do(exitNo, "import", "--replace", mended("second try")), "line 1: ")
	assert.Contains(t, r.do(exitNo, "import", "--replace", "--dry-run", mended("second try")), "line 1: ")
	unstamped := r.do(0, "export") + `{"version":1,"message_id":"0","body":"third try"}`
	assert.Contains(t, r.do(exitUsage, "import", "--replace", writeFile(t, unstamped)), `line 3: it has no "stamp"`)
	assert.Equal(t, []string{"first try", "first try"}, r.bodies(r.dead))
}

func TestReplaceGoesOnWhereItStopped(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	r.park(0, 3)
	mended := strings.ReplaceAll(r.do(0, "export"), `"body":"order"`, `"body":"mended"`)
	lines := strings.SplitAfter(mended, "\n")
	// The first is done, and the second has been imported while its original is still there.
	r.do(0, "import", "--replace", writeFile(t, lines[0]))
	r.do(0, "import", writeFile(t, lines[1]))

	assert.Equal(t, "imported  1\nreplaced  2\n", r.do(0, "import", "--replace", writeFile(t, mended)))
	assert.Equal(t, "imported  0\nreplaced  0\n", r.do(0, "import", "--replace", writeFile(t, mended)))
	assert.Equal(t, []string{"mended", "mended", "mended"}, r.bodies(r.dead))
}
