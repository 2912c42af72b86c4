package cluster

// FindHandlers is for actors.Gather. A member that has been given up, and not yet removed, may be running a handler too.
func (c *carrier) FindHandlers(wireName string) (nodes, outOfReach []string, areEntities bool) {
	n := (*Node)(c)
	n.mu.Lock()
	defer n.mu.Unlock()
	if t := n.routes.types[wireName]; t != nil {
		for _, g := range t.handlers {
			areEntities = areEntities || g.isEntities
			for _, inst := range g.instances {
				if inst.peer != n.self && inst.open() {
					nodes = append(nodes, inst.peer.name)
				}
			}
		}
	}
	for _, name := range n.roster.Silent() {
		if n.byName[name] == nil {
			outOfReach = append(outOfReach, name)
		}
	}
	return nodes, outOfReach, areEntities
}
