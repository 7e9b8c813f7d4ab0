package turns

import (
	"maps"
	"sync"
	"time"
)

const tombstoneLife = 10 * time.Minute

// Tombstones remembers stopped and removed UIDs, so that a late apply revives nothing. The zero value is ready.
type Tombstones struct {
	mu      sync.Mutex
	expiry  map[string]time.Time
	sweptAt time.Time
}

// Add leaves a tombstone, or renews one.
func (t *Tombstones) Add(uid string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if t.expiry == nil {
		t.expiry = map[string]time.Time{}
	}
	if now.Sub(t.sweptAt) > time.Minute {
		maps.DeleteFunc(t.expiry, func(_ string, expiry time.Time) bool { return now.After(expiry) })
		t.sweptAt = now
	}
	t.expiry[uid] = now.Add(tombstoneLife)
}

// Covers says whether the UID has a tombstone.
func (t *Tombstones) Covers(uid string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return !time.Now().After(t.expiry[uid])
}
