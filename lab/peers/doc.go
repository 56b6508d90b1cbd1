// Package peers holds only tests: weft against rdma-core's C programs, Linux's
// software RDMA devices and Wireshark. All but TestCapture skip outside the lab.
// docs/interop.md has the commands and the results.
package peers
