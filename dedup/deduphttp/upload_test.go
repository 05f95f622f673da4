package deduphttp_test

import (
	"bytes"
	"context"
	"database/sql"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// part is a form's field, or its file if it has a file name.
type part struct{ name, file, content string }

type upload struct{ body, contentType string }

// encode returns parts with a new boundary.
func encode(parts ...part) upload {
	var body strings.Builder
	w := multipart.NewWriter(&body)
	for _, p := range parts {
		if p.file == "" {
			_ = w.WriteField(p.name, p.content)
		} else {
			file, _ := w.CreateFormFile(p.name, p.file)
			_, _ = io.WriteString(file, p.content)
		}
	}
	_ = w.Close()
	return upload{body.String(), w.FormDataContentType()}
}

func (s *site) send(u upload) answer {
	return s.do("POST /orders", u.body, "Content-Type", u.contentType)
}

var (
	note    = part{"note", "", "May"}
	invoice = part{"files", "a.txt", "100"}
	photo   = part{"files", "b.jpg", strings.Repeat("x", 10_000)}
)

func before(read func(*http.Request)) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			read(r)
			next.ServeHTTP(w, r)
		})
	}
}

func created(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) }

func TestUploadIsKnownByItsContent(t *testing.T) {
	readers := map[string]func(*http.Request){
		"nothing":        func(*http.Request) {},
		"parse":          func(r *http.Request) { r.FormValue("csrf") },
		"parse to files": func(r *http.Request) { _ = r.ParseMultipartForm(1) },
		"parse and put back": func(r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			r.Body = io.NopCloser(bytes.NewReader(body))
			r.FormValue("csrf")
			r.Body = io.NopCloser(bytes.NewReader(body))
		},
	}
	for first := range readers {
		s := serve(t, deduphttp.Config{}, created, before(func(r *http.Request) { readers[r.Header.Get("Reader")](r) }))
		send := func(reader, target string, parts ...part) answer {
			u := encode(parts...)
			return s.do(target, u.body, "Content-Type", u.contentType, "Reader", reader)
		}
		require.Equal(t, 201, send(first, "POST /orders", note, invoice, photo).status)
		for reader := range readers {
			again := send(reader, "POST /orders", invoice, photo, note)
			assert.True(t, again.replayed(), "%s, then %s", first, reader)
			assert.Len(t, again.header, 3, "only Date, Content-Length and Idempotent-Replayed")
		}
		assert.Zero(t, s.Events.Count(dedup.Conflict))

		for reader := range readers {
			for _, other := range [][]part{
				{note, {"files", "a.txt", "999"}, photo},
				{note, {"files", "c.txt", "100"}, photo},
				{note, {"files", "dir/a.txt", "100"}, photo},
				{note, {"other", "a.txt", "100"}, photo},
				{note, {"files", "", "100"}, photo},
				{{"note", "", "Jun"}, invoice, photo},
				{note, photo, invoice},
				{note, invoice},
				{note, note, invoice, photo},
			} {
				assertProblem(t, send(reader, "POST /orders", other...), 422, "key_reused")
			}
			assertProblem(t, send(reader, "POST /orders?q", note, invoice, photo), 422, "key_reused")
		}
		assert.EqualValues(t, 1, s.runs.Load())
	}
}

func TestUploadThatOuterMiddlewareHasTakenIsRefused(t *testing.T) {
	for name, read := range map[string]func(*http.Request){
		"all": func(r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) },
		"one part": func(r *http.Request) {
			reader, _ := r.MultipartReader()
			_, _ = reader.NextPart()
		},
	} {
		for _, chunked := range []bool{false, true} {
			var log testenv.Log
			u := encode(invoice, photo, note)
			s := serve(t, deduphttp.Config{Logger: log.Logger()}, created, before(read), before(func(r *http.Request) {
				if !chunked {
					r.ContentLength = int64(len(u.body))
				}
			}))
			assertProblem(t, s.send(u), 500, "internal")
			assert.Contains(t, log.String(), "put the body back", name)
			assert.Zero(t, s.runs.Load())
		}
	}
}

func TestEmptyFormThatOuterMiddlewareHasParsed(t *testing.T) {
	s := serve(t, deduphttp.Config{}, created, before(func(r *http.Request) { r.FormValue("csrf") }))
	assert.Equal(t, 201, s.send(encode()).status)
	assert.True(t, s.send(encode()).replayed())
	assertProblem(t, s.send(encode(note)), 422, "key_reused")
}

func TestMalformedUploadIsKnownByItsBytes(t *testing.T) {
	s, u := serve(t, deduphttp.Config{}, created), encode(invoice, photo)
	u.body = u.body[:len(u.body)-100]
	assert.Equal(t, 201, s.send(u).status)
	assert.True(t, s.send(u).replayed())
	u.body += "x"
	assertProblem(t, s.send(u), 422, "key_reused")
}

func TestUploadsWaitForTheFirstAndOneTakesOverIfItFails(t *testing.T) {
	for firstStatus, runs := range map[int]int{201: 1, 500: 2} {
		release, statuses := make(chan struct{}), make(chan int, 10)
		statuses <- firstStatus
		s := serve(t, deduphttp.Config{Wait: time.Minute}, func(w http.ResponseWriter, _ *http.Request) {
			<-release
			w.WriteHeader(<-statuses)
			statuses <- 201
		})
		var wg sync.WaitGroup
		wg.Go(func() { assert.Equal(t, firstStatus, s.send(encode(invoice)).status) })
		s.Events.Await(t, 1, dedup.Started)
		for range 5 {
			wg.Go(func() { assert.Equal(t, 201, s.send(encode(invoice)).status) })
		}
		time.AfterFunc(100*time.Millisecond, func() { close(release) })
		wg.Wait()
		assert.EqualValues(t, runs, s.runs.Load())
	}
}

// This is how 0a1ef39 stores and reads an upload's record. Both releases must
// replay each other's records during a deploy, and the digest must never change.
func TestGoldenUpload(t *testing.T) {
	u := upload{
		"--b\r\nContent-Disposition: form-data; name=\"note\"\r\n\r\nMay\r\n" +
			"--b\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\n\r\n100\r\n--b--\r\n",
		"multipart/form-data; boundary=b",
	}
	rebounded := upload{strings.ReplaceAll(u.body, "--b", "--c"), "multipart/form-data; boundary=c"}
	for fingerprint, parsed := range map[string]bool{"\x00" + u.body: false, "\x00note=May\"f\"\"a\"3": true} {
		start := func() (*site, func() dedup.Result) {
			s := serve(t, deduphttp.Config{}, created, before(func(r *http.Request) {
				if parsed {
					r.FormValue("csrf")
				}
			}))
			return s, func() dedup.Result {
				call := dedup.Call{Scope: "http", Key: deduphttp.RecordKey("ann", "POST", "/orders", "k"), Fingerprint: []byte(fingerprint)}
				result, err := s.Do(t.Context(), call, func(context.Context) ([]byte, error) { return []byte("\x01\x00\xc9\x01\x00old"), nil })
				require.NoError(t, err)
				return result
			}
		}

		s, oldRelease := start()
		oldRelease()
		assert.Equal(t, "old", s.send(u).body)
		assert.Equal(t, parsed, s.send(rebounded).replayed())
		assertProblem(t, s.send(encode(photo)), 422, "key_reused")
		assert.Zero(t, s.runs.Load())

		s, oldRelease = start()
		s.send(u)
		assert.Equal(t, "\x01\x00\xc9\x01\x02\x0cContent-Type\x00\x2fDedup-Upload-1-6a7c9bc9f14181053dc621b3baef1f5c\x00", string(oldRelease().Data))
	}
}

func TestParsedFileIsNotReadIntoMemory(t *testing.T) {
	const size = 32 << 20
	u := encode(part{"f", "large", strings.Repeat("x", size)})
	r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(u.body))
	r.Header = http.Header{"User": {"ann"}, "Idempotency-Key": {"k"}, "Content-Type": {u.contentType}}
	require.NoError(t, r.ParseMultipartForm(1))
	defer func() { assert.NoError(t, r.MultipartForm.RemoveAll()) }()
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
	middleware, err := deduphttp.New(guard.Guard, deduphttp.Config{Caller: userOf, MaxBody: 2 * size})
	require.NoError(t, err)

	var start, end runtime.MemStats
	w := httptest.NewRecorder()
	runtime.ReadMemStats(&start)
	middleware(http.HandlerFunc(created)).ServeHTTP(w, r)
	runtime.ReadMemStats(&end)
	assert.Equal(t, 201, w.Code)
	assert.Less(t, end.TotalAlloc-start.TotalAlloc, uint64(size/16))
}

func TestUploadInATransaction(t *testing.T) {
	d, db := testdb.Plain["SQLite"].Create(t)
	in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect})
	require.NoError(t, err)
	defer in.Close()
	for user, in := range map[string]deduphttp.Inbox{"whole": in, "only Do": struct{ deduphttp.Inbox }{in}} {
		s := &site{t: t}
		handler, err := deduphttp.NewTx(in, deduphttp.Config{Caller: func(*http.Request) string { return user }}, func(http.ResponseWriter, *http.Request, *sql.Tx) error {
			s.runs.Add(1)
			return nil
		})
		require.NoError(t, err)
		s.listen(handler)
		assert.Equal(t, 200, s.send(encode(invoice)).status)
		assert.True(t, s.send(encode(invoice)).replayed())
		assertProblem(t, s.send(encode(photo)), 422, "key_reused")
		assert.EqualValues(t, 1, s.runs.Load())
	}
}
