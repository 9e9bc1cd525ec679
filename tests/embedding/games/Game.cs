// A game that wraps its URL, and dials it with the stock client. Usage: Game URL [print]
// It obeys the server, as ../script.rs describes.

using System;
using System.Net.WebSockets;
using System.Text;
using System.Threading;

static class Game
{
    static void Main(string[] arguments)
    {
        var url = Tideover.Wrap(arguments[0]);
        if (arguments.Length > 1)
        {
            Console.WriteLine($"{url} {Tideover.Status(url).State} {Tideover.ReadLog()}");
            return;
        }
        if (Tideover.Wrap("ftp://example.com") != "ftp://example.com") throw new Exception("it was wrapped");

        var socket = new ClientWebSocket();
        socket.ConnectAsync(new Uri(url), CancellationToken.None).Wait();
#if !NET
        ReloadScripts(arguments[0], url);
#endif
        for (string text; (text = Receive(socket)) != "quit";) Send(socket, Obey(text, url));
        Send(socket, "save");
        socket.CloseOutputAsync(WebSocketCloseStatus.NormalClosure, "", CancellationToken.None).Wait();
    }

    static string Obey(string text, string url)
    {
        if (text == "pause") Tideover.Pause();
        if (text == "resume") Tideover.Resume();
        if (text == "network") Tideover.NetworkChanged();
        if (text == "url") return url;
        if (text == "log") return Tideover.ReadLog() ?? text;
        if (text != "status") return text;
        var status = Tideover.Status(url);
        return $"{status.State} {(status.RoundTrip > TimeSpan.Zero ? "measured" : "unmeasured")}";
    }

    static string Receive(ClientWebSocket socket)
    {
        var buffer = new byte[256];
        var received = socket.ReceiveAsync(new ArraySegment<byte>(buffer), CancellationToken.None).Result;
        if (received.MessageType != WebSocketMessageType.Text) throw new Exception("the connection ended");
        return Encoding.UTF8.GetString(buffer, 0, received.Count);
    }

    static void Send(ClientWebSocket socket, string text)
    {
        var bytes = new ArraySegment<byte>(Encoding.UTF8.GetBytes(text));
        socket.SendAsync(bytes, WebSocketMessageType.Text, true, CancellationToken.None).Wait();
    }

#if !NET
    // Unity's editor reloads scripts by loading them into a new domain, and unloading the old one.
    static void ReloadScripts(string original, string url)
    {
        var domain = AppDomain.CreateDomain("scripts");
        domain.SetData("url", original);
        domain.DoCallBack(WrapInDomain);
        if ((string)domain.GetData("url") != url) throw new Exception("the new domain got another edge");
        AppDomain.Unload(domain);
    }

    static void WrapInDomain()
    {
        var domain = AppDomain.CurrentDomain;
        domain.SetData("url", Tideover.Wrap((string)domain.GetData("url")));
    }
#endif
}
