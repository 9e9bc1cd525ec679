# tideover's edge for a GDScript game in Godot 3, as a second process that ends with the game.
extends Reference

const START_TIMEOUT_MS = 5000


# Returns the URL to dial in place of `url`, or `url` itself if the edge does not start.
# `program` is the path of the tideover program. Call it once for each server.
static func wrap(program: String, url: String) -> String:
	var parts := RegEx.new()
	parts.compile("(?i)^((ws|http)s?://[^/?#]+)(.*)")
	var found := parts.search(url)
	var port := _free_port()
	if found == null or port == 0 or not File.new().file_exists(program):
		push_warning("tideover: the game connects directly")
		return url
	var local := "%s://127.0.0.1:%d" % [found.get_string(2).to_lower(), port]
	var arguments := ["edge", found.get_string(1), "--listen", local, "--parent", str(OS.get_process_id())]
	OS.execute(program, arguments, false)
	var deadline := OS.get_ticks_msec() + START_TIMEOUT_MS
	while OS.get_ticks_msec() < deadline:
		if _is_listening(port):
			return local + found.get_string(3)
	push_warning("tideover: the edge did not start, so the game connects directly")
	return url


# Godot 3 cannot read the output of a process that goes on running, so the game picks the port.
static func _free_port() -> int:
	var random := RandomNumberGenerator.new()
	random.randomize()
	for _try in range(100):
		var port := random.randi_range(20000, 32000)
		var probe := TCP_Server.new()
		if probe.listen(port, "127.0.0.1") == OK:
			probe.stop()
			return port
	return 0


static func _is_listening(port: int) -> bool:
	var probe := StreamPeerTCP.new()
	probe.connect_to_host("127.0.0.1", port)
	OS.delay_msec(10)
	return probe.get_status() == StreamPeerTCP.STATUS_CONNECTED
