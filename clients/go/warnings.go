package penstock

import (
	"log/slog"
	"sync"
	"time"
)

const mostWarnings = 64

// warnings holds those that every call could cause to one a minute each.
type warnings struct {
	logger *slog.Logger
	mu     sync.Mutex
	given  map[string]bool
	since  time.Time
}

func (w *warnings) give(text string) {
	w.mu.Lock()
	if time.Since(w.since) >= time.Minute {
		w.given, w.since = map[string]bool{}, time.Now()
	}
	isNew := !w.given[text] && len(w.given) < mostWarnings
	if isNew {
		w.given[text] = true
	}
	w.mu.Unlock()
	if isNew {
		w.logger.Warn(text)
	}
}
