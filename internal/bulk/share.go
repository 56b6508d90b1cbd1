package bulk

import "context"

// counts leaves the smallest buffers out of a share, so that a user's small messages
// pass while its large ones wait for an answer.
func (u *User) counts(size int) bool { return !u.Alone && size > Size(1) }

// claim waits until size bytes more are within the user's share. It comes before
// the turn, so that a user at its share holds up nobody else.
func (p *Pool) claim(ctx context.Context, user *User, size int) error {
	if !user.counts(size) {
		return nil
	}
	for {
		p.mu.Lock()
		if held := p.claims[user]; held == 0 || held+size <= p.limit-p.claimed-size {
			p.claims[user], p.claimed = held+size, p.claimed+size
			p.mu.Unlock()
			return nil
		}
		if p.eased == nil {
			p.eased = make(chan struct{})
		}
		eased := p.eased
		p.mu.Unlock()
		if err := await(ctx, user, nil, eased); err != nil {
			return err
		}
	}
}

// unclaim needs the pool locked.
func (p *Pool) unclaim(user *User, size int) {
	if !user.counts(size) {
		return
	}
	p.claimed -= size
	if p.claims[user] -= size; p.claims[user] == 0 {
		delete(p.claims, user)
	}
	if p.eased != nil {
		close(p.eased)
		p.eased = nil
	}
}

func (p *Pool) giveUp(user *User, size int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unclaim(user, size)
}
