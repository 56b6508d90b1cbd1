package nfs

// A shape passes over one XDR type.
type shape func(*walker)

func none(*walker)     {}
func opaque(w *walker) { w.Opaque() }
func data(w *walker)   { w.data() }

func fixed(size uint32) shape { return func(w *walker) { w.Skip(size) } }

func sequence(fields ...shape) shape {
	return func(w *walker) {
		for _, field := range fields {
			field(w)
		}
	}
}

func array(element shape) shape {
	return func(w *walker) {
		for n := w.Count(); n > 0 && w.OK(); n-- {
			element(w)
		}
	}
}

func optional(value shape) shape {
	return func(w *walker) {
		if w.Bool() {
			value(w)
		}
	}
}

// list is a linked list.
func list(element shape) shape {
	return func(w *walker) {
		for w.Bool() {
			element(w)
		}
	}
}

// cases are the arms of a union, by discriminant.
type cases []shape

func union(arms cases) shape {
	return func(w *walker) {
		if which := w.Uint32(); which < uint32(len(arms)) && arms[which] != nil {
			arms[which](w)
		} else {
			w.Fail()
		}
	}
}
