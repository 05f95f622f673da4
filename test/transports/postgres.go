package transports

import (
	"database/sql"
	"time"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// postgres gives each topic a database of its own.
type postgres struct{}

func (p postgres) create(t testenv.TB, topic Topic) string {
	topic.Addr = testdb.Postgres().Create(t).DSN()
	subscriber := p.subscriber(t, topic).(*wsql.Subscriber)
	check(t, subscriber.SubscribeInitialize(topic.Name))
	return topic.Addr
}

func (postgres) publisher(t testenv.TB, topic Topic) message.Publisher {
	publisher, err := wsql.NewPublisher(wsql.BeginnerFromStdSQL(openPostgres(t, topic.Addr)),
		wsql.PublisherConfig{SchemaAdapter: wsql.DefaultPostgreSQLSchema{}}, nil)
	check(t, err)
	return publisher
}

func (postgres) subscriber(t testenv.TB, topic Topic) message.Subscriber {
	const pause = 20 * time.Millisecond
	subscriber, err := wsql.NewSubscriber(wsql.BeginnerFromStdSQL(openPostgres(t, topic.Addr)), wsql.SubscriberConfig{
		ConsumerGroup:  group,
		SchemaAdapter:  wsql.DefaultPostgreSQLSchema{},
		OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{},
		AckDeadline:    &topic.AckDeadline,
		PollInterval:   5 * pause, ResendInterval: pause, RetryInterval: pause,
	}, nil)
	check(t, err)
	return subscriber
}

func openPostgres(t testenv.TB, dsn string) *sql.DB {
	db, err := sql.Open("pgx", dsn)
	check(t, err)
	closeAtEnd(t, db)
	return db
}
