package turns

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestATombstoneLastsTenMinutesAndIsThenSwept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tombstones Tombstones
		tombstones.Add("a")
		time.Sleep(10 * time.Minute)
		if !tombstones.Covers("a") || tombstones.Covers("b") {
			t.Error("only a should be covered")
		}
		time.Sleep(time.Second)
		tombstones.Add("b")
		if tombstones.Covers("a") || len(tombstones.expiry) != 1 {
			t.Errorf("a is still there: %v", tombstones.expiry)
		}
	})
}
