package provider_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	pb "farnode.dev/provider/providerv1"
)

func TestAPodIsStoppedAndRemovedOnAFullDisk(t *testing.T) {
	if _, err := os.Stat("/dev/full"); err != nil {
		t.Skip("this system has no /dev/full")
	}
	backend := newPlain()
	config := newConfig(t)
	s := serveWith(t, config, backend, nil)
	s.start(sample("a", "a", pb.RestartPolicy_RESTART_POLICY_ALWAYS))

	// From here on, each new record is written to a device that is always full.
	records, err := filepath.Glob(filepath.Join(config.StateDir, "pods", "*", "*.json"))
	must(t, err)
	equal(t, len(records), 2)
	for _, record := range records {
		eventually(t, "no write to be under way", func() bool { return os.Symlink("/dev/full", record+".new") == nil })
	}

	s.stop("a", time.Minute)
	s.await("a", isStopped)
	equal(t, strings.Contains(backend.history(), "delete"), true)
	s.remove("a")
	eventually(t, "the pod to go", func() bool { return len(s.snapshot()) == 0 })
}
