# Builds the files of a release, and keeps them as the artifact `release`. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  build:
    strategy:
      matrix:
        include:
          # A Linux binary needs the glibc that it was built with, so this is the oldest runner.
          - { name: servers, runner: ubuntu-22.04, parts: server-linux-x64 server-linux-arm64 }
          - { name: libraries, runner: ubuntu-22.04, parts: linux-x64 linux-arm64 win-x64 android-arm64 android-arm }
          - { name: apple, runner: macos-15, parts: osx ios-arm64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-mingw-w64-x86-64-win32
      - run: scripts/release ${{ matrix.parts }}
      - uses: actions/upload-artifact@v4
        with:
          name: part-${{ matrix.name }}
          path: |
            target/dist/*.tar.gz
            target/libraries

  pack:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-dotnet@v4
        with:
          dotnet-version: "8.0"
      - uses: actions/download-artifact@v4
        with:
          pattern: part-*
          merge-multiple: true
          path: target
      - run: scripts/release unity nuget c
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: target/dist
