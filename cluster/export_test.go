package cluster

// BreakConnections closes every connection of the node, as a flaky network would.
func (n *Node) BreakConnections() { n.net.closeConns() }
