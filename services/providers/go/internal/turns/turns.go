// Package turns holds the rules that make mutations safe to repeat and reorder: fencing, one at a time, tombstones.
package turns

import (
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Turns runs the mutations of each key one after the other. The zero value is ready.
type Turns struct {
	mu     sync.Mutex
	fence  uint64
	queues map[string]*queue
}

type queue struct {
	sync.Mutex
	length int
}

// Do runs the mutation in its turn, unless a newer leader has been seen by then.
func (t *Turns) Do(key string, token uint64, mutation func() error) error {
	t.mu.Lock()
	t.fence = max(t.fence, token)
	if t.queues == nil {
		t.queues = map[string]*queue{}
	}
	q := t.queues[key]
	if q == nil {
		q = &queue{}
		t.queues[key] = q
	}
	q.length++
	t.mu.Unlock()

	q.Lock()
	defer func() {
		q.Unlock()
		t.mu.Lock()
		defer t.mu.Unlock()
		if q.length--; q.length == 0 {
			delete(t.queues, key)
		}
	}()

	t.mu.Lock()
	newest := t.fence
	t.mu.Unlock()
	if token != 0 && token < newest {
		return status.Errorf(codes.Aborted, "fencing token %d is stale: %d has been seen", token, newest)
	}
	return mutation()
}
