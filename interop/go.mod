module github.com/weft/weft/interop

go 1.26.0

require (
	github.com/go-git/go-billy/v5 v5.6.0
	github.com/weft/weft v0.0.0
	github.com/willscott/go-nfs v0.0.4
	github.com/willscott/go-nfs-client v0.0.0-20240104095149-b44639837b00
)

require (
	github.com/cyphar/filepath-securejoin v0.2.5 // indirect
	github.com/ebitengine/purego v0.11.3 // indirect
	github.com/google/uuid v1.6.0 // indirect
	github.com/hashicorp/golang-lru/v2 v2.0.7 // indirect
	github.com/rasky/go-xdr v0.0.0-20170124162913-1a41d1a06c93 // indirect
	golang.org/x/sys v0.51.0 // indirect
)

replace github.com/weft/weft => ../
