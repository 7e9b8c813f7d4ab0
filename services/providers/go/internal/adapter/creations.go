package adapter

import (
	"sync"
	"time"
)

// creationGrace is how long a shutdown waits for the CreatePod calls that are under way.
const creationGrace = 10 * time.Second

// creations counts the pods that are being created, so that a shutdown cuts none of them short:
// the next process could not tell whether such a pod has run. The zero value is ready.
type creations struct {
	mu       sync.Mutex
	closed   bool
	underWay sync.WaitGroup
}

// begin says whether a creation may begin. If so, end must follow.
func (c *creations) begin() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed {
		c.underWay.Add(1)
	}
	return !c.closed
}

func (c *creations) end() { c.underWay.Done() }

// close lets no further creation begin, and waits for those that have.
func (c *creations) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	awaitGroup(&c.underWay, creationGrace)
}
