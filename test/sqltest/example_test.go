package sqltest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"gorm.io/driver/mysql"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxinbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// DBTX and Queries have the shape of what sqlc generates for pgx.
type DBTX interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
}

type Queries struct{ db DBTX }

func (q *Queries) WithTx(tx pgx.Tx) *Queries { return &Queries{db: tx} }

func (q *Queries) CreateOrder(ctx context.Context, item string) error {
	_, err := q.db.Exec(ctx, "INSERT INTO orders (item) VALUES ($1)", item)
	return err
}

func (q *Queries) CountOrders(ctx context.Context) (count int64, err error) {
	err = q.db.QueryRow(ctx, "SELECT count(*) FROM orders").Scan(&count)
	return count, err
}

func Example_sqlc() {
	ctx := context.Background()
	pool := testdb.Postgres().Create(testenv.Package).PgxPool(testenv.Package, 2)
	_, err := pool.Exec(ctx, "CREATE TABLE orders (item TEXT)")
	check(err)
	queries := &Queries{db: pool}

	in, err := pgxinbox.New(ctx, pool, pgxinbox.Config{Namespace: "billing"})
	check(err)
	defer in.Close()

	handler := in.Handler(func(msg *message.Message, tx pgx.Tx) error {
		return queries.WithTx(tx).CreateOrder(msg.Context(), string(msg.Payload))
	})

	for range 2 {
		check(handler(message.NewMessage("1001", []byte("a book"))))
	}
	fmt.Println(queries.CountOrders(ctx))
	// Output: 1 <nil>
}

type Order struct {
	ID   int
	Item string
}

func (o *Order) AfterCreate(*gorm.DB) error {
	if o.Item == "a unicorn" {
		return errors.New("out of stock")
	}
	return nil
}

func Example_gorm() {
	ctx := context.Background()
	for _, server := range []*testdb.Server{testdb.Postgres(), testdb.MySQL()} {
		db := server.Create(testenv.Package).Open(testenv.Package, 2)
		dialector := mysql.New(mysql.Config{Conn: db})
		if server.Dialect == sqlstore.Postgres {
			dialector = postgres.New(postgres.Config{Conn: db})
		}
		orm, err := gorm.Open(dialector, &gorm.Config{Logger: logger.Discard})
		check(err)
		check(orm.AutoMigrate(&Order{}))
		in, err := inbox.New(ctx, db, inbox.Config{Namespace: "billing", Dialect: server.Dialect})
		check(err)

		handler := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
			session := orm.WithContext(msg.Context())
			session.Statement.ConnPool = tx
			return session.Create(&Order{Item: string(msg.Payload)}).Error
		})

		for range 2 {
			check(handler(message.NewMessage("1001", []byte("a book"))))
		}
		err = handler(message.NewMessage("1002", []byte("a unicorn"))) // It fails after its insert.
		var orders []Order
		check(orm.Find(&orders).Error)
		fmt.Println(orders, err)
		check(in.Close())
	}
	// Output:
	// [{1 a book}] out of stock
	// [{1 a book}] out of stock
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
