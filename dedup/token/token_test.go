package token_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/token"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// Concurrent redemption on every store is tested in test/sqltest.

func succeed(context.Context) error { return nil }

func setUp(t *testing.T) (guard *testenv.Guard, issuer *token.Issuer, issue func() string) {
	guard = testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{Retention: time.Second})
	issuer, err := token.New(guard.Guard, token.Config{Purpose: "checkout", Caller: func(r *http.Request) string { return r.Header.Get("User") }})
	require.NoError(t, err)
	return guard, issuer, func() string {
		issued, err := issuer.Issue(t.Context(), "ann")
		require.NoError(t, err)
		return issued
	}
}

func TestEachRefusalHasItsReason(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guard, issuer, issue := setUp(t)
		ctx, used, idle := t.Context(), issue(), issue()
		other, err := token.New(guard.Guard, token.Config{Purpose: "refund"})
		require.NoError(t, err)

		require.ErrorIs(t, issuer.Redeem(ctx, "ann", "made up", nil), token.ErrUnknown)
		require.ErrorIs(t, other.Redeem(ctx, "ann", used, nil), token.ErrUnknown)
		require.ErrorIs(t, issuer.Redeem(ctx, "bob", used, nil), token.ErrWrongCaller)
		require.ErrorIs(t, issuer.Redeem(ctx, "ann", used, func(context.Context) error { return errors.ErrUnsupported }), errors.ErrUnsupported)
		require.NoError(t, issuer.Redeem(ctx, "ann", used, succeed))
		time.Sleep(30*time.Minute - time.Second)
		require.ErrorIs(t, issuer.Redeem(ctx, "ann", used, nil), token.ErrUsed)
		time.Sleep(time.Second)
		require.ErrorIs(t, issuer.Redeem(ctx, "ann", used, nil), token.ErrUsed)
		require.ErrorIs(t, issuer.Redeem(ctx, "ann", idle, nil), token.ErrExpired)
		time.Sleep(time.Hour)
		require.ErrorIs(t, issuer.Redeem(ctx, "ann", used, nil), token.ErrUnknown)

		assert.Equal(t, []int{2, 1, 7}, []int{guard.Events.Count(dedup.TokenIssued), guard.Events.Count(dedup.TokenRedeemed), guard.Events.Count(dedup.TokenRefused)})
		_, err = issuer.Issue(ctx, "")
		require.ErrorContains(t, err, "caller is empty")
	})
}

// These records are stored by users, and must stay readable.
func TestGoldenFormat(t *testing.T) {
	guard, issuer, _ := setUp(t)
	_, err := guard.Do(t.Context(), dedup.Call{Scope: "token:checkout", Key: "issued:26f95d1a-2483-82b9-a373-547d1d6f6c91", Retention: 61 * time.Minute},
		func(context.Context) ([]byte, error) { return []byte("334495f1-cd9c-815b-9232-bbf68b550625"), nil })
	require.NoError(t, err)
	require.NoError(t, issuer.Redeem(t.Context(), "ann", "T", succeed))
	status, err := guard.Inspect(t.Context(), "token:checkout", "used:26f95d1a-2483-82b9-a373-547d1d6f6c91")
	require.NoError(t, err)
	assert.Equal(t, dedup.Done, status.State)
}

func TestMiddlewareReadsAHeaderOrAFormField(t *testing.T) {
	_, issuer, issue := setUp(t)
	handler := issuer.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("item") == "" {
			http.Error(w, "no item", http.StatusUnprocessableEntity)
		}
	}))
	inForm, inHeader := issue(), issue()
	for _, step := range []struct {
		user, header, form string
		status             int
		body               string
	}{
		{"ann", "", "item=1", 400, "token_missing"},
		{"", inHeader, "item=1", 403, "caller_unknown"},
		{"bob", inHeader, "item=1", 403, "token_wrong_caller"},
		{"ann", "guess", "item=1", 403, "token_unknown"},
		{"ann", inHeader, "item=1", 200, ""},
		{"ann", "", "idempotency_token=" + inForm, 422, "no item"},
		{"ann", "", "item=1&idempotency_token=" + inForm, 200, ""},
		{"ann", inForm, "item=1", 409, "token_used"},
	} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", strings.NewReader(step.form))
		r.Header = http.Header{"User": {step.user}, "Idempotency-Token": {step.header}, "Content-Type": {"application/x-www-form-urlencoded"}}
		handler.ServeHTTP(w, r)
		assert.Equal(t, step.status, w.Code)
		assert.Contains(t, w.Body.String(), step.body)
	}
}

func TestHandlerThatGivesUpLeavesTheTokenUsable(t *testing.T) {
	_, issuer, issue := setUp(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	w, r, issued := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, "/", nil), issue()
	r.Header = http.Header{"User": {"ann"}, "Idempotency-Token": {issued}}
	issuer.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })).ServeHTTP(w, r)
	assert.GreaterOrEqual(t, w.Code, http.StatusInternalServerError)
	require.NoError(t, issuer.Redeem(t.Context(), "ann", issued, succeed))
}

// forgetful loses every completion.
type forgetful struct{ dedup.Store }

func (s forgetful) Apply(ctx context.Context, ops []dedup.Op) ([]dedup.Reply, error) {
	if ops[0].Verb == dedup.Complete {
		return nil, errors.ErrUnsupported
	}
	return s.Store.Apply(ctx, ops)
}

func TestTokenThatWasNotStoredIsNotIssued(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guard := testenv.NewGuard(t, forgetful{memstore.New(memstore.Config{})}, dedup.Config{})
		issuer, err := token.New(guard.Guard, token.Config{Purpose: "checkout"})
		require.NoError(t, err)
		issued, err := issuer.Issue(t.Context(), "ann")
		require.ErrorIs(t, err, dedup.ErrUnavailable)
		assert.Empty(t, issued)
		assert.Zero(t, guard.Events.Count(dedup.TokenIssued))
	})
}
