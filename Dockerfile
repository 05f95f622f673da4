FROM golang:1.26-alpine AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -o /out/ ./examples/demo ./examples/payments

FROM alpine:3
COPY --from=build /out/ /usr/local/bin/
USER nobody
