package savedlogs

import (
	"context"
	"io"
	"strings"
	"testing"

	"github.com/virtual-kubelet/virtual-kubelet/node/api"

	pb "farnode.dev/provider/providerv1"
)

func TestTheEndOfALongLogIsKeptInWholeLines(t *testing.T) {
	const line = "a line with no time\n"
	dir := t.TempDir()
	saver := Start(t.Context(), []Run{{Container: "main"}}, func(context.Context, string, api.ContainerLogOpts) (io.ReadCloser, error) {
		return io.NopCloser(strings.NewReader(strings.Repeat(line, 3*keepBytes/len(line)) + "last")), nil
	})
	if err := saver.Finish(dir); err != nil {
		t.Fatal(err)
	}
	saved, err := Read(dir, &pb.LogsRequest{Container: "main"})
	if err != nil || len(saved) > keepBytes || len(saved) < keepBytes-len(line) || strings.ReplaceAll(string(saved), line, "") != "last" {
		t.Errorf("got %d bytes and %v", len(saved), err)
	}
}
