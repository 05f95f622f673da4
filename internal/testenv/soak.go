//go:build soak

package testenv

// Soak is whether tests run at full length, which the build tag soak asks for.
const Soak = true
