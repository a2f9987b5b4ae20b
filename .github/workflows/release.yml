name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          # The oldest images, so that the binaries run with an older C library too.
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    env:
      NAME: bus-${{ github.ref_name }}-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal
      - run: cargo +stable build --release --locked
      - name: Check the version, and run the demo
        run: |
          test "$(target/release/bus --version)" = "bus ${GITHUB_REF_NAME#v}"
          target/release/bus demo
      - name: Pack it with its man page and completions
        run: |
          mkdir "$NAME"
          cp target/release/bus README.md CHANGELOG.md "$NAME"
          "$NAME/bus" man > "$NAME/bus.1"
          for shell in bash zsh fish; do "$NAME/bus" completions "$shell" > "$NAME/completions.$shell"; done
          tar -czf "$NAME.tar.gz" "$NAME"
      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.target }}
          path: bus-*.tar.gz

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          merge-multiple: true
      - run: sha256sum bus-*.tar.gz > SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes bus-*.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
