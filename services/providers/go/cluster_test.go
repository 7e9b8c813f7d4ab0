package provider_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "farnode.dev/provider/providerv1"
)

func (s *served) greet(cluster string) error {
	_, err := s.GetInfo(s.ctx, &pb.GetInfoRequest{ClusterId: cluster})
	return err
}

func TestASecondClusterIsRefusedUntilThePodsAreGoneEvenAfterARestart(t *testing.T) {
	backend := newPlain()
	s := serve(t, backend)
	must(t, s.greet("one"))
	s.start(sample("1", "p", never))
	s = s.restart(backend)
	err := s.greet("two")
	hasCode(t, err, codes.FailedPrecondition)
	advice := regexp.MustCompile(`"one".*"two".*delete the pods.*another state directory`)
	equal(t, advice.MatchString(status.Convert(err).Message()), true)
	must(t, s.greet(""))
	must(t, s.greet("one"))

	s.remove("1")
	must(t, s.greet("two"))
	s.start(sample("2", "q", never))
	hasCode(t, s.greet("one"), codes.FailedPrecondition)
}

func TestPodsWithNoClusterOnRecordBelongToTheFirstThatCalls(t *testing.T) {
	for _, canRecord := range []bool{true, false} {
		backend := newPlain()
		s := serve(t, backend)
		s.start(sample("1", "p", never))
		record := filepath.Join(s.config.StateDir, "cluster.json")
		_, err := os.Stat(record)
		equal(t, os.IsNotExist(err), true)
		if !canRecord {
			must(t, os.Mkdir(record+".new", 0o700))
		}
		s = s.restart(backend)
		must(t, s.greet("one"))
		hasCode(t, s.greet("two"), codes.FailedPrecondition)
	}
}

func TestAClusterThatIsDisplacedMustConnectAgain(t *testing.T) {
	s := serve(t, newPlain())
	must(t, s.greet("one"))
	watch, err := s.WatchPods(s.ctx, &pb.WatchPodsRequest{})
	must(t, err)
	_, err = watch.Recv()
	must(t, err)
	must(t, s.greet("two"))
	_, err = watch.Recv()
	hasCode(t, err, codes.Unavailable)
}

func TestAClusterRecordOfALaterVersionIsNotMisread(t *testing.T) {
	config := newConfig(t)
	record := filepath.Join(config.StateDir, "cluster.json")
	must(t, os.WriteFile(record, []byte(`{"version": 2}`), 0o600))
	equal(t, strings.Contains(failToServe(t, config), "cluster.json has state version 2"), true)
}
