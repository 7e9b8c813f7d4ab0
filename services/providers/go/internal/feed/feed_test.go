package feed

import (
	"io"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/wrapperspb"
)

func TestALargeSnapshotIsPagedAndASlowReaderGetsOnlyTheNewest(t *testing.T) {
	var f Feed[*wrapperspb.StringValue]
	for i := range 30 {
		f.Set(strconv.Itoa(i), wrapperspb.String(strings.Repeat("x", pageBytes/10)))
	}
	var pages []Page[*wrapperspb.StringValue]
	err := f.Watch(t.Context(), func(page Page[*wrapperspb.StringValue]) error {
		if pages = append(pages, page); len(pages) == 1 {
			f.Set("0", wrapperspb.String("outdated"))
			f.Set("0", wrapperspb.String("newest"))
			f.Delete("1")
		}
		if len(page.Removed) > 0 {
			return io.EOF
		}
		return nil
	})
	if err != io.EOF || len(pages) != 4 {
		t.Fatalf("got %d pages and %v", len(pages), err)
	}
	for i, page := range pages[:3] {
		if len(page.Items) != 10 || page.Complete != (i == 2) {
			t.Errorf("page %d has %d items, and complete is %t", i, len(page.Items), page.Complete)
		}
	}
	if last := pages[3]; len(last.Items) != 1 || last.Items[0].Value != "newest" || last.Removed[0] != "1" || last.Complete {
		t.Errorf("the changes are %v", last)
	}
}
