// Command driver takes the steps of clients/scenarios with the Go client.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"penstock"
)

type step struct {
	Step, Domain, Value, Token string
	To, Inner                  []string
	Call                       []struct {
		Key  string
		Cost uint64
	}
	TLS                 *struct{ CA, Cert, Key string }
	Amounts             map[string]uint64
	Cost                *uint64
	Retries             *float64
	Timeout, Patience   float64
	Callers, Status     int
	Overloaded, Reserve bool

	WhenAway      string  `json:"when_away"`
	SettleTimeout float64 `json:"settle_timeout"`
	RequestID     string  `json:"request_id"`
	RetryAfter    string  `json:"retry_after"`
}

type answer map[string]any

type driver struct {
	client *penstock.Client
	held   []*penstock.Decision
	// It cancels what `start` began, and returns that call's error.
	cancel func() error
}

func main() {
	var d driver
	for steps := json.NewDecoder(os.Stdin); steps.More(); {
		var given step
		must(0, steps.Decode(&given))
		result, err := d.take(given)
		switch {
		case errors.Is(err, penstock.ErrRefused):
			result = answer{"error": "refused"}
		case errors.Is(err, penstock.ErrUnsettled):
			result = answer{"error": "unsettled"}
		case err != nil:
			result = answer{"error": "settings"}
		}
		must(0, json.NewEncoder(os.Stdout).Encode(result))
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func (d *driver) take(given step) (result answer, err error) {
	ctx, patience := context.Background(), seconds(given.Patience)
	switch given.Step {
	case "connect":
		d.client, err = penstock.New(given.config())
	case "check":
		return shown(d.client.Check(ctx, given.call()))
	case "acquire":
		return shown(d.client.Acquire(ctx, given.call(), patience))
	case "reserve":
		decision, err := d.client.Reserve(ctx, given.call(), patience)
		if err == nil && decision.Allowed {
			d.held = append(d.held, decision)
		}
		return shown(decision, err)
	case "crowd":
		return d.crowd(given), nil
	case "use":
		for _, decision := range d.held {
			decision.Usage = given.usage()
		}
	case "settle":
		state, err := d.held[len(d.held)-1].Settle(ctx)
		return answer{"state": state}, err
	case "end":
		for _, decision := range d.held {
			decision.Close()
		}
		d.held = nil
	case "flush":
		err = d.client.Flush(ctx)
	case "start":
		ctx, cancel := context.WithCancel(ctx)
		ended := make(chan error)
		go func() {
			_, err := d.client.Reserve(ctx, given.call(), patience)
			ended <- err
		}()
		d.cancel = func() error { cancel(); return <-ended }
	case "cancel":
		if !errors.Is(d.cancel(), context.Canceled) {
			return answer{"error": "it was not cancelled"}, nil
		}
	case "serve":
		return answer{"address": d.serve(given)}, nil
	default:
		log.Fatal("there is no step ", given.Step)
	}
	return answer{}, err
}

func (d *driver) crowd(given step) answer {
	decisions := make(chan *penstock.Decision)
	for range given.Callers {
		go func() {
			decisions <- must(d.client.Acquire(context.Background(), given.call(), seconds(given.Patience)))
		}()
	}
	allowed, attempts := 0, 0
	for range given.Callers {
		decision := <-decisions
		if attempts += decision.Attempts; decision.Allowed {
			allowed++
		}
	}
	return answer{"allowed": allowed, "attempts": attempts}
}

func (d *driver) serve(given step) string {
	describe := func(r *http.Request) *penstock.Call {
		if key := strings.Split(r.URL.Path, "/")[1]; key != "free" {
			call := penstock.NewCall("test", key, given.Value).Amount("output", 100)
			if given.RequestID != "" {
				call = call.RequestID(given.RequestID)
			}
			return call
		}
		return nil
	}
	var options []penstock.Option
	if given.Reserve {
		options = append(options, penstock.Reserving())
	}
	var handler http.Handler = http.HandlerFunc(respond)
	for _, key := range slices.Backward(given.Inner) {
		handler = d.client.Middleware(func(*http.Request) *penstock.Call { return penstock.NewCall("test", key, given.Value) })(handler)
	}
	return httptest.NewServer(d.client.Middleware(describe, options...)(handler)).Listener.Addr().String()
}

func respond(w http.ResponseWriter, r *http.Request) {
	switch action := strings.Split(r.URL.Path, "/")[2]; action {
	case "ok":
	case "usage":
		penstock.UsageFrom(r.Context()).SetAmount("output", 7)
	case "stream":
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	default:
		w.Header().Set("Retry-After", "500")
		w.WriteHeader(must(strconv.Atoi(action)))
	}
}

func seconds(given float64) time.Duration {
	return time.Duration(given * float64(time.Second))
}

func (s step) config() penstock.Config {
	config := penstock.Config{
		Addresses: s.To, WhenAway: penstock.Closed, Token: s.Token,
		Timeout: seconds(s.Timeout), SettleTimeout: seconds(s.SettleTimeout),
	}
	if s.WhenAway == "open" {
		config.WhenAway = penstock.Open
	}
	if s.Retries != nil {
		config.RetryBudget = &penstock.RetryBudget{Burst: *s.Retries}
	}
	if s.TLS != nil {
		own := must(tls.LoadX509KeyPair(s.TLS.Cert, s.TLS.Key))
		config.TLS = &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{own}}
		config.TLS.RootCAs.AppendCertsFromPEM(must(os.ReadFile(s.TLS.CA)))
	}
	return config
}

func (s step) call() *penstock.Call {
	call := penstock.NewCall(s.Domain, s.Call[0].Key, s.Value).Costing(s.Call[0].Cost)
	for _, descriptor := range s.Call[1:] {
		call = call.And(descriptor.Key, s.Value).Costing(descriptor.Cost)
	}
	for name, amount := range s.Amounts {
		call = call.Amount(name, amount)
	}
	if s.RequestID != "" {
		call = call.RequestID(s.RequestID)
	}
	return call
}

func (s step) usage() *penstock.Usage {
	usage := &penstock.Usage{}
	if s.Overloaded {
		usage.SetOverloaded()
	}
	if s.Cost != nil {
		usage.SetCost(*s.Cost)
	}
	for name, amount := range s.Amounts {
		usage.SetAmount(name, amount)
	}
	usage.RecordResponse(s.Status, http.Header{"Retry-After": {s.RetryAfter}})
	return usage
}

func shown(decision *penstock.Decision, err error) (answer, error) {
	if err != nil {
		return nil, err
	}
	var used []uint64
	for _, limit := range decision.Limits {
		used = append(used, limit.Used)
	}
	result := answer{
		"allowed": decision.Allowed, "away": decision.Away, "attempts": decision.Attempts,
		"used": used, "id": decision.ReservationID(),
	}
	if decision.RetryAfter > 0 {
		result["retry_after"] = decision.RetryAfter.Seconds()
	}
	return result, nil
}
