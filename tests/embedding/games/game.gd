# A game that starts its edge with the recipe, and echoes what the server sends.
extends SceneTree

var client := WebSocketClient.new()


func _initialize() -> void:
	var url: String = preload("tideover.gd").wrap(OS.get_environment("TIDEOVER"), OS.get_environment("URL"))
	client.connect("data_received", self, "_echo")
	client.connect_to_url(url)


func _idle(_delta: float) -> bool:
	client.poll()
	OS.delay_msec(5)
	return false


func _echo() -> void:
	var server := client.get_peer(1)
	server.set_write_mode(WebSocketPeer.WRITE_MODE_TEXT)
	server.put_packet(server.get_packet())
