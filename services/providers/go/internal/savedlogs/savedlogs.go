// Package savedlogs keeps a stopped pod's logs. farnode wants them until the pod is removed, but the only way to stop
// a virtual-kubelet provider's pod is to delete it, logs and all.
package savedlogs

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"

	pb "farnode.dev/provider/providerv1"
)

const (
	// How much of the end of each log is kept.
	keepBytes = 4 << 20
	// How long the deletion waits for the logs to open, and the report of the pod's end for them to finish.
	logTimeout = 2 * time.Second
)

// Run names one log of a pod.
type Run struct {
	Container string
	Previous  bool
}

func (r Run) path(dir string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s/%t", r.Container, r.Previous))
	return filepath.Join(dir, fmt.Sprintf("%x.log", sum[:16]))
}

// Saver follows logs while their pod ends.
type Saver struct {
	cancel  context.CancelFunc
	copying sync.WaitGroup
	tails   map[Run]*tail
}

// Start returns once the logs are open, so that the pod can be deleted.
func Start(ctx context.Context, runs []Run, open func(context.Context, string, api.ContainerLogOpts) (io.ReadCloser, error)) *Saver {
	ctx, cancel := context.WithCancel(ctx)
	s := &Saver{cancel: cancel, tails: map[Run]*tail{}}
	var opening sync.WaitGroup
	for _, run := range runs {
		kept := &tail{}
		s.tails[run] = kept
		opening.Add(1)
		s.copying.Go(func() {
			log, err := open(ctx, run.Container, api.ContainerLogOpts{Follow: !run.Previous, Previous: run.Previous, Timestamps: true})
			opening.Done()
			if err != nil || log == nil {
				return
			}
			context.AfterFunc(ctx, func() { log.Close() })
			// A log that breaks off as its pod goes is still worth what came before.
			_, _ = io.Copy(kept, log)
		})
	}
	waitBriefly(&opening)
	return s
}

// Finish writes what was read into dir.
func (s *Saver) Finish(dir string) (err error) {
	waitBriefly(&s.copying)
	s.cancel()
	for run, kept := range s.tails {
		if data := kept.bytes(); len(data) > 0 {
			err = errors.Join(err, os.WriteFile(run.path(dir), data, 0o600))
		}
	}
	return err
}

func waitBriefly(group *sync.WaitGroup) {
	done := make(chan struct{})
	go func() {
		group.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(logTimeout):
	}
}

// Read returns the part of a saved log that the request asks for.
func Read(dir string, request *pb.LogsRequest) ([]byte, error) {
	data, err := os.ReadFile(Run{request.Container, request.Previous}.path(dir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	lines := slices.Collect(bytes.Lines(data))
	if request.TailLines != nil && *request.TailLines < uint64(len(lines)) {
		lines = lines[len(lines)-int(*request.TailLines):]
	}
	var wanted []byte
	for _, line := range lines {
		stamp, text, _ := bytes.Cut(line, []byte(" "))
		// Not every provider gives the times that it is asked for.
		if at, err := time.Parse(time.RFC3339Nano, string(stamp)); err == nil {
			if request.Since != nil && at.Before(request.Since.AsTime()) {
				continue
			}
			if !request.Timestamps {
				line = text
			}
		}
		wanted = append(wanted, line...)
	}
	return wanted, nil
}

// tail keeps the last keepBytes that were written to it, from the start of a line on if there is one.
type tail struct {
	mu   sync.Mutex
	data []byte
}

func (t *tail) Write(data []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.data = append(t.data, data...); len(t.data) > 2*keepBytes {
		t.trim()
	}
	return len(data), nil
}

func (t *tail) trim() {
	if excess := len(t.data) - keepBytes; excess > 0 {
		rest := t.data[excess:]
		t.data = bytes.Clone(rest[bytes.IndexByte(rest[:len(rest)-1], '\n')+1:])
	}
}

func (t *tail) bytes() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.trim()
	return t.data
}
