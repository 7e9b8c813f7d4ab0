// Package feed is the snapshot-then-changes stream behind every Watch call.
package feed

import (
	"context"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	pageBytes = 1 << 20
	// Limit is the most items that the contract lets a provider hold.
	Limit = 200_000
)

// Feed holds the newest item of each key. Items must not change once they are set. The zero value is empty.
type Feed[T proto.Message] struct {
	mu       sync.Mutex
	items    map[string]T
	watchers map[*watcher]struct{}
}

// A watcher notes only keys, so a slow one skips outdated states and holds up nobody.
type watcher struct {
	changed map[string]struct{}
	wake    chan struct{}
	// dropped is the error that ends the watch, once there is one.
	dropped error
}

func (w *watcher) wakeUp() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

// Page is one message of a watch.
type Page[T any] struct {
	Items    []T
	Removed  []string
	Complete bool
}

// Set adds or replaces an item.
func (f *Feed[T]) Set(key string, item T) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if old, ok := f.items[key]; ok && proto.Equal(old, item) {
		return
	}
	if f.items == nil {
		f.items = map[string]T{}
	}
	f.items[key] = item
	f.announce(key)
}

// Delete removes an item, if it is there.
func (f *Feed[T]) Delete(key string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, ok := f.items[key]; ok {
		delete(f.items, key)
		f.announce(key)
	}
}

// HasRoom says whether setting the key would stay within Limit.
func (f *Feed[T]) HasRoom(key string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, held := f.items[key]
	return held || len(f.items) < Limit
}

func (f *Feed[T]) announce(key string) {
	for w := range f.watchers {
		if w.changed[key] = struct{}{}; len(w.changed) > 2*Limit {
			f.drop(w, "the caller fell too far behind; watch again")
		}
		w.wakeUp()
	}
}

// DropWatchers ends the watches that are open now.
func (f *Feed[T]) DropWatchers(reason string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for w := range f.watchers {
		f.drop(w, reason)
		w.wakeUp()
	}
}

func (f *Feed[T]) drop(w *watcher, reason string) {
	w.changed = nil
	w.dropped = status.Error(codes.Unavailable, reason)
	delete(f.watchers, w)
}

// Watch sends a snapshot, its marker, and then changes, until ctx ends or send fails.
func (f *Feed[T]) Watch(ctx context.Context, send func(Page[T]) error) error {
	w := &watcher{changed: map[string]struct{}{}, wake: make(chan struct{}, 1)}
	f.mu.Lock()
	if f.watchers == nil {
		f.watchers = map[*watcher]struct{}{}
	}
	f.watchers[w] = struct{}{}
	next := Page[T]{Items: slices.Collect(maps.Values(f.items)), Complete: true}
	f.mu.Unlock()
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.watchers, w)
	}()

	for {
		err := paginate(next, send)
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		case <-w.wake:
		}
		if next, err = f.changes(w); err != nil {
			return err
		}
	}
}

func (f *Feed[T]) changes(w *watcher) (page Page[T], err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if w.dropped != nil {
		return page, w.dropped
	}
	for key := range w.changed {
		if item, ok := f.items[key]; ok {
			page.Items = append(page.Items, item)
		} else {
			page.Removed = append(page.Removed, key)
		}
	}
	clear(w.changed)
	return page, nil
}

func paginate[T proto.Message](whole Page[T], send func(Page[T]) error) error {
	for len(whole.Items)+len(whole.Removed) > 0 || whole.Complete {
		var page Page[T]
		size := 0
		for ; len(whole.Items) > 0 && size < pageBytes; whole.Items = whole.Items[1:] {
			page.Items = append(page.Items, whole.Items[0])
			size += proto.Size(whole.Items[0])
		}
		for ; len(whole.Removed) > 0 && size < pageBytes; whole.Removed = whole.Removed[1:] {
			page.Removed = append(page.Removed, whole.Removed[0])
			size += len(whole.Removed[0])
		}
		if len(whole.Items) == 0 {
			page.Complete, whole.Complete = whole.Complete, false
		}
		if err := send(page); err != nil {
			return err
		}
	}
	return nil
}
