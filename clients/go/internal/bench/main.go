// Command bench compares the time of a check through the client with that through a bare generated stub.
// It takes the address of a server whose policy is clients/bench.yaml.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"penstock"
	"penstock/penstockv1"
)

const rounds, checksInTurn = 200, 200

func main() {
	client, err := penstock.New(penstock.Config{Addresses: os.Args[1:], WhenAway: penstock.Closed})
	if err != nil {
		log.Fatal(err)
	}
	connection, err := grpc.NewClient(os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	stub := penstockv1.NewLimiterClient(connection)
	// As a request's context can be, which makes the client do the most.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	bare := func() bool {
		descriptor := &penstockv1.Descriptor{Entries: []*penstockv1.Entry{{Key: "user", Value: "ada"}}}
		answer, err := stub.Check(ctx, &penstockv1.CheckRequest{Domain: "bench", Descriptors: []*penstockv1.Descriptor{descriptor}})
		return err == nil && answer.Allowed
	}
	full := func() bool {
		decision, err := client.Check(ctx, penstock.NewCall("bench", "user", "ada"))
		return err == nil && decision.Allowed
	}
	var stubTimes, clientTimes, ratios []float64
	for range rounds {
		ofStub, ofClient := microsOf(bare), microsOf(full)
		stubTimes, clientTimes, ratios = append(stubTimes, ofStub), append(clientTimes, ofClient), append(ratios, ofClient/ofStub)
	}
	fmt.Printf("stub %.0f µs, client %.0f µs, ratio %.2f\n", median(stubTimes), median(clientTimes), median(ratios))
}

func microsOf(check func() bool) float64 {
	started := time.Now()
	for range checksInTurn {
		if !check() {
			log.Fatal("a check was not allowed")
		}
	}
	return time.Since(started).Seconds() * 1e6 / checksInTurn
}

func median(figures []float64) float64 {
	return slices.Sorted(slices.Values(figures))[len(figures)/2]
}
