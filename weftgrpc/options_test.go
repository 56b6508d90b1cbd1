package weftgrpc_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"

	"github.com/weft/weft/weftgrpc"
)

func TestTargets(t *testing.T) {
	for target, good := range map[string]bool{
		"host:1": true, "[::1]:1": true, "dns:///host:1": true, "passthrough:///host:1": true, "/run/app.sock": true, "unix:///run/app.sock": true,
		"host": false, "": false, "xds:///service": false, "unix:app.sock": false, "dns://resolver/host:1": false,
	} {
		cc, err := weftgrpc.NewClient(target)
		if (err == nil) != good {
			t.Errorf("%q: %v", target, err)
		}
		if err == nil {
			cc.Close()
		}
	}
}

func TestInterceptorsRunOnceAndInOrderOnEveryPath(t *testing.T) {
	order := make(chan string, 100)
	var serving []weftgrpc.ServerOption
	var dialing []weftgrpc.DialOption
	for _, n := range []string{"1", "2"} {
		serving = append(serving,
			weftgrpc.ChainUnaryInterceptor(func(ctx context.Context, r any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				order <- "s" + n
				return next(ctx, r)
			}),
			weftgrpc.ChainStreamInterceptor(func(impl any, s grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				order <- "S" + n
				return next(impl, s)
			}))
		dialing = append(dialing,
			weftgrpc.WithChainUnaryInterceptor(func(ctx context.Context, m string, r, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, o ...grpc.CallOption) error {
				order <- "c" + n
				return next(ctx, m, r, reply, cc, o...)
			}),
			weftgrpc.WithChainStreamInterceptor(func(ctx context.Context, d *grpc.StreamDesc, cc *grpc.ClientConn, m string, next grpc.Streamer, o ...grpc.CallOption) (grpc.ClientStream, error) {
				order <- "C" + n
				return next(ctx, d, cc, m, o...)
			}))
	}
	ours := serve(t, weftgrpc.NewServer(serving...), listen(t, anyPort), echoing())
	stock := serve(t, grpc.NewServer(), listenTCP(t, anyPort), echoing())
	for want, cc := range map[string]grpc.ClientConnInterface{
		"c1c2s1s2C1C2S1S2": dial(t, ours, dialing...), "s1s2S1S2": dialStock(t, ours), "c1c2C1C2": dial(t, stock, dialing...),
	} {
		c := pb.NewTestServiceClient(cc)
		must(t, echo(patient(t), c, 1))
		stream, err := c.FullDuplexCall(patient(t))
		must(t, err)
		must(t, stream.CloseSend())
		_, _ = stream.Recv() // waits for the handler
		got := ""
		for len(order) > 0 {
			got += <-order
		}
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

type jsonCodec struct{}

func (jsonCodec) Name() string                       { return "json" }
func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func init() { encoding.RegisterCodec(jsonCodec{}) }

type token struct{ needsTLS bool }

func (k token) RequireTransportSecurity() bool { return k.needsTLS }

func (token) GetRequestMetadata(_ context.Context, uri ...string) (map[string]string, error) {
	return map[string]string{"Authorization": uri[0]}, nil
}

type interceptorsOption struct{ grpc.EmptyCallOption }

func TestCallOptionsAreHonouredOrRefused(t *testing.T) {
	address := serve(t, weftgrpc.NewServer(weftgrpc.MaxSendMsgSize(1000)), listen(t, anyPort), echoing())
	c := pb.NewTestServiceClient(dial(t, address, weftgrpc.WithDefaultCallOptions(grpc.MaxCallSendMsgSize(5000))))
	for _, test := range []struct {
		option grpc.CallOption
		size   int
		want   codes.Code
	}{
		{interceptorsOption{}, 1, codes.OK},
		{&interceptorsOption{}, 2000, codes.ResourceExhausted},
		{grpc.MaxCallSendMsgSize(10), 20, codes.ResourceExhausted},
		{grpc.MaxCallRecvMsgSize(10), 20, codes.ResourceExhausted},
		{grpc.CallContentSubtype("json"), 20, codes.OK},
		{grpc.ForceCodec(jsonCodec{}), 20, codes.OK},
		{grpc.CallContentSubtype("unheard-of"), 1, codes.Internal},
		{grpc.UseCompressor("unheard-of"), 1, codes.Internal},
		{grpc.PerRPCCredentials(token{needsTLS: true}), 1, codes.Unauthenticated},
		{experimental.AcceptCompressors("gzip"), 1, codes.Unimplemented},
	} {
		var reported []error
		err := echo(patient(t), c, test.size, grpc.OnFinish(func(err error) { reported = append(reported, err) }), test.option)
		wantCode(t, err, test.want)
		if !slices.Equal(reported, []error{err}) {
			t.Errorf("%T: OnFinish heard %v", test.option, reported)
		}
	}
}

func mutualTLS(t *testing.T) credentials.TransportCredentials {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "both"}, NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, DNSNames: []string{"other.test"},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return credentials.NewTLS(&tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	})
}

func TestMutualTLSOnEveryPath(t *testing.T) {
	creds := mutualTLS(t)
	whoAmI := &service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		p, _ := peer.FromContext(ctx)
		name := p.AuthInfo.(credentials.TLSInfo).State.PeerCertificates[0].Subject.CommonName
		md, _ := metadata.FromIncomingContext(ctx)
		return &pb.SimpleResponse{Username: fmt.Sprint(name, md.Get(":authority"), len(md.Get("authorization"))), Payload: payload(1 << 20)}, nil
	}}
	ours := serve(t, weftgrpc.NewServer(weftgrpc.Creds(creds)), listen(t, anyPort), whoAmI)
	stock := serve(t, grpc.NewServer(grpc.Creds(creds)), listenTCP(t, anyPort), whoAmI)
	secure := weftgrpc.WithTransportCredentials(creds)
	for _, cc := range []grpc.ClientConnInterface{dial(t, ours, secure), dial(t, stock, secure), dialStock(t, ours, grpc.WithTransportCredentials(creds))} {
		var p peer.Peer
		c := pb.NewTestServiceClient(cc)
		reply, err := c.UnaryCall(patient(t), &pb.SimpleRequest{}, grpc.Peer(&p), grpc.CallAuthority("other.test"), grpc.PerRPCCredentials(token{true}))
		must(t, err)
		if reply.GetUsername() != "both[other.test] 1" || p.AuthInfo.AuthType() != "tls" {
			t.Errorf("got %q, from %v", reply.GetUsername(), p)
		}
		wantCode(t, echo(patient(t), c, 1, grpc.CallAuthority("uncovered.test")), codes.Unavailable)
	}
	for _, stranger := range []*weftgrpc.ClientConn{dial(t, ours), dial(t, ours, weftgrpc.WithTransportCredentials(mutualTLS(t)))} {
		wantCode(t, echo(patient(t), pb.NewTestServiceClient(stranger), 1), codes.Unavailable)
	}
}

func TestDialOptionsApplyToEveryCall(t *testing.T) {
	creds := mutualTLS(t)
	whoAmI := &service{unary: func(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		return &pb.SimpleResponse{Username: fmt.Sprint(md.Get(":authority"), md.Get("authorization"))}, nil
	}}
	for _, address := range []string{
		serve(t, weftgrpc.NewServer(weftgrpc.Creds(creds)), listen(t, anyPort), whoAmI),
		serve(t, grpc.NewServer(grpc.Creds(creds)), listenTCP(t, anyPort), whoAmI),
	} {
		as := func(authority string) pb.TestServiceClient {
			return pb.NewTestServiceClient(dial(t, address,
				weftgrpc.WithTransportCredentials(creds), weftgrpc.WithAuthority(authority), weftgrpc.WithPerRPCCredentials(token{true})))
		}
		reply, err := as("other.test").UnaryCall(patient(t), &pb.SimpleRequest{})
		must(t, err)
		if want := "[other.test] [https://other.test/grpc.testing.TestService]"; reply.GetUsername() != want {
			t.Errorf("got %q, want %q", reply.GetUsername(), want)
		}
		wantCode(t, echo(patient(t), as("uncovered.test"), 1), codes.Unavailable)
	}
}

// A nameless codec is JSON, under a name that no server has registered.
type nameless struct{ jsonCodec }

func (nameless) Name() string { return "nameless" }

type namelessV2 struct{ nameless }

func (c namelessV2) Marshal(v any) (mem.BufferSlice, error) {
	data, err := c.nameless.Marshal(v)
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (c namelessV2) Unmarshal(data mem.BufferSlice, v any) error {
	return c.nameless.Unmarshal(data.Materialize(), v)
}

func TestAServersForcedCodecServesEveryClient(t *testing.T) {
	address := serve(t, weftgrpc.NewServer(weftgrpc.ForceServerCodecV2(namelessV2{})), listen(t, anyPort), echoing())
	for _, cc := range []grpc.ClientConnInterface{dial(t, address), dialStock(t, address)} {
		c := pb.NewTestServiceClient(cc)
		must(t, echo(patient(t), c, 20, grpc.ForceCodec(nameless{})))
		wantCode(t, echo(patient(t), c, 20), codes.Internal)
	}
}

func TestStockClientsMayPingAsThePolicySays(t *testing.T) {
	const (
		preface, settings = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
		ping              = "\x00\x00\x08\x06\x00\x00\x00\x00\x00pingpong"
		pings             = 10 // package grpc ends a connection at the fourth ping that comes too soon
	)
	lenient := keepalive.EnforcementPolicy{MinTime: -time.Second, PermitWithoutStream: true}
	for policy, tolerated := range map[keepalive.EnforcementPolicy]bool{{}: false, lenient: true} {
		conn, err := net.Dial("tcp", serve(t, weftgrpc.NewServer(weftgrpc.KeepaliveEnforcementPolicy(policy)), listen(t, anyPort), echoing()))
		must(t, err)
		defer conn.Close()
		must(t, conn.SetDeadline(time.Now().Add(patience)))
		_, err = io.WriteString(conn, preface+settings)
		must(t, err)
		var heard []byte
		for sent := 1; sent <= pings && err == nil; sent++ {
			_, err = io.WriteString(conn, ping)
			for buf := make([]byte, 256); err == nil && bytes.Count(heard, []byte("pingpong")) < sent; {
				var n int
				n, err = conn.Read(buf)
				heard = append(heard, buf[:n]...)
				if bytes.Contains(heard, []byte("too_many_pings")) {
					err = io.EOF // which follows a second later
				}
			}
		}
		if (err == nil) != tolerated {
			t.Errorf("with %+v, the server answered %q, %v", policy, heard, err)
		}
	}
}

func TestHealthAndReflection(t *testing.T) {
	s := weftgrpc.NewServer()
	healthpb.RegisterHealthServer(s, health.NewServer())
	reflection.Register(s)
	address := serve(t, s, listen(t, anyPort), echoing())
	for _, cc := range []grpc.ClientConnInterface{dial(t, address), dialStock(t, address)} {
		watch, err := healthpb.NewHealthClient(cc).Watch(patient(t), &healthpb.HealthCheckRequest{})
		must(t, err)
		state, err := watch.Recv()
		must(t, err)
		stream, err := reflectionpb.NewServerReflectionClient(cc).ServerReflectionInfo(patient(t))
		must(t, err)
		must(t, stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
		list, err := stream.Recv()
		must(t, err)
		if state.GetStatus() != healthpb.HealthCheckResponse_SERVING || len(list.GetListServicesResponse().GetService()) != 4 {
			t.Errorf("got %v and %v", state, list)
		}
	}
}
