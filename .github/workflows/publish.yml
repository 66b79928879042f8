name: Publish to the Comfy Registry

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  check:
    uses: ./.github/workflows/check.yml

  publish:
    needs: check
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The tag must be the version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - run: pip install comfy-cli ruff
      - name: Take this version's part of the changelog
        run: |
          awk -v heading="## ${GITHUB_REF_NAME#v}" '/^## / { on = ($0 == heading); next } on' CHANGELOG.md > "$RUNNER_TEMP/changes.md"
          test -s "$RUNNER_TEMP/changes.md"
      - run: comfy --skip-prompt --no-enable-telemetry node publish --token "$TOKEN" --changelog-file "$RUNNER_TEMP/changes.md"
        env:
          TOKEN: ${{ secrets.REGISTRY_ACCESS_TOKEN }}
