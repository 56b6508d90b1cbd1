package interop

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/weft/weft"
)

const serverVariable = "WEFT_TEST_CALL_SERVER"

// The test binary is also the benchmark's server, which runs until its input ends.
func init() {
	protocol := os.Getenv(serverVariable)
	if protocol == "" {
		return
	}
	fast, fastErr := weft.Listen("shm", "127.0.0.1:0")
	tcp, tcpErr := net.Listen("tcp", "127.0.0.1:0")
	if fastErr != nil || tcpErr != nil {
		fmt.Fprintln(os.Stderr, fastErr, tcpErr)
		os.Exit(1)
	}
	serve := (&http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(make([]byte, 64)) // the client notices any failure
	})}).Serve
	if protocol == "grpc" {
		server := grpc.NewServer()
		pb.RegisterTestServiceServer(server, echoService{})
		serve = server.Serve
	}
	go serve(fast) //nolint:errcheck // likewise
	go serve(tcp)  //nolint:errcheck // likewise
	fmt.Println(fast.Addr(), tcp.Addr())
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

func caller(b *testing.B, protocol, address string, dial dialFunc) func() error {
	if protocol == "grpc" {
		client, request := grpcClient(b, address, dial), &pb.SimpleRequest{Payload: &pb.Payload{Body: make([]byte, 64)}}
		return func() error { _, err := client.UnaryCall(context.Background(), request); return err }
	}
	client := &http.Client{Transport: &http.Transport{
		MaxIdleConnsPerHost: 64,
		DialContext:         func(ctx context.Context, _, address string) (net.Conn, error) { return dial(ctx, address) },
	}}
	b.Cleanup(client.CloseIdleConnections)
	return func() error {
		response, err := client.Get("http://" + address)
		if err == nil {
			defer response.Body.Close()
			_, err = io.Copy(io.Discard, response.Body)
		}
		return err
	}
}

// BenchmarkCalls makes small calls to a second process, on shm and on TCP loopback in
// turn. Give it a count: -benchtime 8x.
func BenchmarkCalls(b *testing.B) {
	const turn = 200 * time.Millisecond
	for _, protocol := range []string{"grpc", "http"} {
		for _, callers := range []int{1, 64} {
			b.Run(fmt.Sprint(protocol, "/", callers), func(b *testing.B) {
				server := exec.Command(os.Args[0])
				server.Env, server.Stderr = append(os.Environ(), serverVariable+"="+protocol), os.Stderr
				in, _ := server.StdinPipe() // Start reports what is wrong
				out, _ := server.StdoutPipe()
				noError(b, server.Start())
				b.Cleanup(func() { in.Close(); noError(b, server.Wait()) })
				var fast, tcp string
				_, err := fmt.Fscanln(out, &fast, &tcp)
				noError(b, err)
				calls := [2]func() error{
					caller(b, protocol, fast, func(ctx context.Context, a string) (net.Conn, error) {
						return (&weft.Dialer{}).DialContext(ctx, "shm", a)
					}),
					caller(b, protocol, tcp, func(ctx context.Context, a string) (net.Conn, error) {
						return (&net.Dialer{}).DialContext(ctx, "tcp", a)
					}),
				}
				round := func(made *[2]atomic.Int64) {
					for i, call := range calls {
						var running sync.WaitGroup
						end := time.Now().Add(turn)
						for range callers {
							running.Go(func() {
								for ; time.Now().Before(end); made[i].Add(1) {
									if err := call(); err != nil {
										b.Error(err)
										return
									}
								}
							})
						}
						running.Wait()
					}
				}
				var warmUp, made [2]atomic.Int64
				for round(&warmUp); b.Loop(); {
					round(&made)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(made[0].Load())/float64(b.N)/turn.Seconds(), "calls/s")
				b.ReportMetric(float64(made[0].Load())/float64(made[1].Load()), "x-TCP")
			})
		}
	}
}
