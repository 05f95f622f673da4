package webtest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	adapter "github.com/gwatts/gin-adapter"
	"github.com/labstack/echo/v4"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func Example() {
	guard, _ := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "shop"})
	defer guard.Close()
	idempotent, _ := deduphttp.New(guard, deduphttp.Config{Caller: ann})
	orders := 0
	createOrder := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		orders++
		fmt.Fprint(w, "order ", orders)
	})
	mux, router, e, engine := http.NewServeMux(), chi.NewRouter(), echo.New(), gin.New()

	mux.Handle("POST /orders", http.TimeoutHandler(idempotent(createOrder), 10*time.Second, "try again"))

	router.Use(idempotent)                 // chi
	e.Use(echo.WrapMiddleware(idempotent)) // Echo 4 or 5
	engine.Use(adapter.Wrap(idempotent))   // Gin, with github.com/gwatts/gin-adapter

	router.Post("/orders", createOrder)
	e.POST("/orders", echo.WrapHandler(createOrder))
	engine.POST("/orders", gin.WrapH(createOrder))
	for key, program := range []http.Handler{mux, router, e, engine} {
		for range 2 {
			w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", nil)
			r.Header.Set("Idempotency-Key", fmt.Sprint(key))
			program.ServeHTTP(w, r)
			fmt.Println(w.Body)
		}
	}
	// Output:
	// order 1
	// order 1
	// order 2
	// order 2
	// order 3
	// order 3
	// order 4
	// order 4
}
