package durable

// news is what a transaction may have made for somebody to act on.
type news struct {
	ready    map[string]int      // how many ready rows each queue may have gained
	keyed    map[string]shardSet // and the shards in which it has new rows
	unblocks bool
	timers   bool
	results  [][]byte // their tickets
	members  bool
	others   bool // the other nodes should look, whatever else it has

	own map[string]appetite // of this node
}

// appetite is what a node is about to claim from a queue.
type appetite struct {
	room   int
	shards shardSet
}

func (n *news) touch(queue string) {
	if n.ready == nil {
		n.ready = map[string]int{}
	}
	n.ready[queue]++
}

func (n *news) touchLine(queue string, key int64) {
	if n.keyed == nil {
		n.keyed = map[string]shardSet{}
	}
	n.keyed[queue] |= oneShard(shardOf(key))
}

// causeIn returns what it has for a consumer of a queue.
func (n *news) causeIn(queue string, shards shardSet) (c cause) {
	if n.ready[queue] > 0 {
		c |= readyRows
	}
	if n.keyed[queue]&shards != 0 {
		c |= keyedRows
	}
	if n.unblocks && shards != 0 {
		c |= endedBlocks
	}
	return c
}

// concernsOthers reports whether the other nodes should be woken. To wake them for rows that are taken here only makes them look in vain.
func (n *news) concernsOthers() bool {
	for queue, count := range n.ready {
		if count > n.own[queue].room {
			return true
		}
	}
	for queue, shards := range n.keyed {
		if shards&^n.own[queue].shards != 0 {
			return true
		}
	}
	return n.unblocks || n.timers || n.members || n.others
}
