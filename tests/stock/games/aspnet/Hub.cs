// A SignalR hub for aspnet.mjs, which runs the shop. It exits when its standard input ends.
using System.Buffers;
using System.Collections.Concurrent;
using System.Diagnostics.CodeAnalysis;
using System.Text.Json;
using System.Text.Json.Nodes;
using Microsoft.AspNetCore.Connections;
using Microsoft.AspNetCore.SignalR;
using Microsoft.AspNetCore.SignalR.Protocol;

var builder = WebApplication.CreateSlimBuilder(args);
builder.Logging.ClearProviders();
builder.Services.AddSingleton<IHubProtocol, MessagePackProtocol>();
// By default a call that hangs holds up all of its client's later calls.
builder.Services.AddSignalR(options => options.MaximumParallelInvocationsPerClient = 100);
var app = builder.Build();
app.Urls.Add("http://127.0.0.1:0");
app.MapHub<ShopHub>("/hub");
await app.StartAsync();
ShopHub.Report(new { port = new Uri(app.Urls.Single()).Port });

var everyone = app.Services.GetRequiredService<IHubContext<ShopHub>>().Clients.All;
while (Console.ReadLine() is { } line)
{
    var command = JsonNode.Parse(line)!;
    if (command["push"] is { } number) await everyone.SendAsync("Tick", (int)number);
    else if (command["kick"] is not null) ShopHub.KickAll();
    else ShopHub.Finish((int)command["call"]!, (string?)command["result"], (string?)command["error"]);
}

class ShopHub : Hub
{
    static readonly ConcurrentDictionary<int, TaskCompletionSource<string?>> Calls = new();
    static readonly ConcurrentDictionary<string, HubCallerContext> Players = new();
    static int lastCall;

    public Task<string?> Buy(string body) => Ask("buy");
    public Task<string?> Count(string body) => Ask("count");
    public Task<string?> Hang(string body) => Ask("hang");
    public Task<string?> Note(string body) => Ask("note");
    public Task<string?> Catalogue(string body) => Ask("catalogue");
    public Task<string?> Fail(string body) => Ask("fail");
    public string Echo(string body) => body;

    public override Task OnConnectedAsync()
    {
        Players[Context.ConnectionId] = Context;
        return Task.CompletedTask;
    }

    public override Task OnDisconnectedAsync(Exception? error)
    {
        Players.TryRemove(Context.ConnectionId, out _);
        Report(new { left = error?.Message });
        return Task.CompletedTask;
    }

    internal static void Report(object report) => Console.WriteLine(JsonSerializer.Serialize(report));

    internal static void KickAll()
    {
        foreach (var player in Players.Values) player.Abort();
    }

    internal static void Finish(int call, string? result, string? error)
    {
        if (error is null) Calls[call].SetResult(result);
        else Calls[call].SetException(new HubException(error));
    }

    Task<string?> Ask(string route)
    {
        var call = Interlocked.Increment(ref lastCall);
        var answer = Calls[call] = new();
        Report(new { call, route });
        // A closing connection waits for its calls.
        return answer.Task.WaitAsync(Context.ConnectionAborted);
    }
}

/// <summary>
/// The MessagePack hub protocol is a NuGet package, but ASP.NET Core holds a copy for Blazor, under
/// another name and with only strings and numbers for arguments. This gives it the usual name.
/// </summary>
class MessagePackProtocol : IHubProtocol
{
    const string BlazorPack =
        "Microsoft.AspNetCore.Components.Server.BlazorPack.BlazorPackHubProtocol, Microsoft.AspNetCore.Components.Server";
    readonly IHubProtocol inner = (IHubProtocol)Activator.CreateInstance(Type.GetType(BlazorPack, throwOnError: true)!)!;

    public string Name => "messagepack";
    public int Version => inner.Version;
    public TransferFormat TransferFormat => inner.TransferFormat;
    public bool IsVersionSupported(int version) => inner.IsVersionSupported(version);
    public ReadOnlyMemory<byte> GetMessageBytes(HubMessage message) => inner.GetMessageBytes(message);
    public void WriteMessage(HubMessage message, IBufferWriter<byte> output) => inner.WriteMessage(message, output);

    public bool TryParseMessage(ref ReadOnlySequence<byte> input, IInvocationBinder binder, [NotNullWhen(true)] out HubMessage? message) =>
        inner.TryParseMessage(ref input, binder, out message);
}
