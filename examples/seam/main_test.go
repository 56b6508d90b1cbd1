package main

func Example() {
	main()
	// Output: WARP AND WEFT
}
