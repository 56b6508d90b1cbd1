// Package transfer moves large amounts of memory between processes. The owner of some memory makes
// it a [Region], and hands out the region's [Token] by any means. Whoever has the token reads or
// writes the region. Such a transfer is called one-sided, because the owner makes no call for it.
// Each process opens an [Engine], which holds its regions and makes its transfers:
//
//	owner, err := transfer.Open(ctx, transfer.Config{Listen: []string{":0"}})
//	weights, err := owner.Alloc(8<<30, transfer.ReadOnly)
//	text := weights.Token().String()
//
//	// In another process:
//	token, err := transfer.ParseToken(text)
//	engine, err := transfer.Open(ctx, transfer.Config{})
//	shard, err := engine.Alloc(1<<30, transfer.Private)
//	err = engine.Read(ctx, transfer.Batch{
//		Local: shard, Remote: token,
//		Ranges: []transfer.Range{{Remote: 3 << 30, Length: 1 << 30}},
//	})
//
// The bytes are then in shard.Bytes(). [Engine.Write] moves them the other way. A [Batch] can
// also list scattered [Pages], and carry a notice, which is a short message that the owner gets
// from [Engine.Notice].
//
// A transfer can use several network links at once. The connection to each address at which the
// owner listens is called a rail. A transfer is spread over all rails, and finishes on the others
// if one fails.
//
// # Guarantees
//
//   - When a call returns, with or without an error, nothing touches its local memory any more.
//   - When a Write returns nil, its bytes are in the owner's memory. One that fails may have
//     written any part of them, but none lands after a later transfer of the same Engine has begun.
//   - A notice reaches the owner after all the bytes of its batch, and at most once.
//   - When [Region.Close] returns, no peer's write lands in memory that the owner can use.
//   - Transfers that are under way at the same time are in no order.
//
// A token is a secret, and nothing is encrypted. A program that does not use this package can get
// from one token to the Engine's other regions of the same [Access], so give parties who must be
// kept apart an Engine each.
package transfer
