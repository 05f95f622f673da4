package newcomer

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// files returns the text of the repository's files whose names end in a suffix, by path.
func files(t *testing.T, suffixes ...string) map[string]string {
	texts := map[string]string{}
	require.NoError(t, filepath.WalkDir(testenv.Root(), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == ".git" && entry.IsDir() {
			return fs.SkipDir
		}
		for _, suffix := range suffixes {
			if err == nil && entry.Type().IsRegular() && strings.HasSuffix(path, suffix) {
				var text []byte
				text, err = os.ReadFile(path)
				texts[path] = string(text)
			}
		}
		return err
	}))
	return texts
}

func squeeze(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestDocsAgreeWithTheCode(t *testing.T) {
	var examples, code strings.Builder
	for path, text := range files(t, ".go", ".py", ".php") {
		if code.WriteString(text); strings.Contains(path, "example") || strings.Contains(path, "testdata") {
			examples.WriteString(squeeze(text))
		}
	}
	snippets := 0
	for path, page := range files(t, ".md") {
		for _, snippet := range regexp.MustCompile("(?s)```(?:go|python|php)\n(.*?)```").FindAllStringSubmatch(page, -1) {
			if path == tutorialPath {
				break // TestTutorial runs its programs from the page itself.
			}
			snippets++
			assert.True(t, strings.Contains(examples.String(), squeeze(snippet[1])), "%s: no example that runs has:\n%s", path, snippet[1])
		}
		for _, test := range regexp.MustCompile("`(Test\\w+)").FindAllStringSubmatch(page, -1) {
			assert.True(t, strings.Contains(code.String(), "func "+test[1]+"("), "%s: there is no %s", path, test[1])
		}
	}
	assert.Positive(t, snippets)
}

// anchorsOf returns the anchors that GitHub gives a page's headings.
func anchorsOf(page string) (anchors []string) {
	punctuation := regexp.MustCompile(`[^\pL\pN _-]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
	}
	return anchors
}

func TestDocsLinksLeadSomewhere(t *testing.T) {
	pages := files(t, ".md")
	for path, page := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):#\s]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(page, -1) {
			target, anchor := path, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(path), link[1])
			}
			_, err := os.Stat(target)
			assert.NoError(t, err, path)
			if linked, isPage := pages[target]; isPage && anchor != "" {
				assert.Contains(t, anchorsOf(linked), anchor, "%s links to a heading that %s lacks", path, target)
			}
		}
	}
}
