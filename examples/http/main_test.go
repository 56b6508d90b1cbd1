package main

func Example() {
	main()
	// Output:
	// hello over HTTP/1.1
	// hello over HTTP/2.0
}
