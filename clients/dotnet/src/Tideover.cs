using System;
using System.Collections.Concurrent;
using System.Text;

/// <summary>tideover's edge, inside a game. Any thread may call it.</summary>
/// <remarks>
/// The native library owns all the state and never calls back, so this class needs nothing that
/// IL2CPP lacks, and a domain reload leaves nothing dangling.
/// </remarks>
public static partial class Tideover
{
    /// <summary>How the connections to a server travel.</summary>
    public enum LinkState
    {
        /// <summary>The game reaches its server as it would without tideover.</summary>
        Direct = 0,
        /// <summary>There is no link, and the game has no connection that needs one.</summary>
        Idle = 1,
        /// <summary>The link is being made, or waits out an outage.</summary>
        Connecting = 2,
        /// <summary>The link is up over UDP.</summary>
        Udp = 3,
        /// <summary>The link is up over TCP.</summary>
        Tcp = 4,
    }

    /// <summary>The state of a link at one moment.</summary>
    public struct LinkStatus
    {
        /// <summary>How the connections travel.</summary>
        public LinkState State { get; internal set; }

        /// <summary>The smoothed round trip. It is zero unless the link is up.</summary>
        public TimeSpan RoundTrip { get; internal set; }
    }

    /// <summary>This is room for a loopback address, for the cause of an error, or for a log line.</summary>
    const int LineSize = 1024;

    static readonly ConcurrentQueue<string> problems = new ConcurrentQueue<string>();
    static readonly bool isLoaded = Load();

    /// <summary>
    /// Returns the URL that the game dials in place of <paramref name="url"/>, which is a ws, wss,
    /// http or https URL. It does not wait for the network. If the edge cannot run, it returns
    /// <paramref name="url"/> itself, and <see cref="ReadLog"/> says why.
    /// </summary>
    public static string Wrap(string url)
    {
        if (url == null) throw new ArgumentNullException(nameof(url));
        if (!isLoaded) return url;
        var text = ToNative(url);
        var buffer = new byte[text.Length + LineSize];
        return Native.tideover_wrap(text, buffer, (UIntPtr)buffer.Length) == 0 ? FromNative(buffer) : url;
    }

    /// <summary>As <see cref="Wrap(string)"/>, for a <see cref="Uri"/>.</summary>
    public static Uri Wrap(Uri url)
    {
        if (url == null) throw new ArgumentNullException(nameof(url));
        return new Uri(Wrap(url.AbsoluteUri));
    }

    /// <summary>Describes the link for a URL that was given to Wrap, or that it returned.</summary>
    public static LinkStatus Status(string url)
    {
        if (url == null) throw new ArgumentNullException(nameof(url));
        if (!isLoaded) return default(LinkStatus);
        uint microseconds;
        var state = (LinkState)Native.tideover_link_status(ToNative(url), out microseconds);
        return new LinkStatus { State = state, RoundTrip = TimeSpan.FromTicks(microseconds * 10L) };
    }

    /// <summary>
    /// Gives the edge a writable folder, before the first Wrap. After a crash, the next run then
    /// ends the old sessions at once.
    /// </summary>
    public static void UseFolder(string folder)
    {
        if (folder == null) throw new ArgumentNullException(nameof(folder));
        if (isLoaded) Native.tideover_use_folder(ToNative(folder));
    }

    /// <summary>Says that the app is about to be suspended. The Unity package calls it.</summary>
    public static void Pause()
    {
        if (isLoaded) Native.tideover_pause();
    }

    /// <summary>Says that the app is back. The Unity package calls it.</summary>
    public static void Resume()
    {
        if (isLoaded) Native.tideover_resume();
    }

    /// <summary>Says that the device has another network. Both packages call it.</summary>
    public static void NetworkChanged()
    {
        if (isLoaded) Native.tideover_network_changed(IntPtr.Zero);
    }

    /// <summary>
    /// Lets what the game has sent leave, for up to three seconds, and stops the edge. Both packages
    /// call it when the game quits. A later Wrap starts afresh.
    /// </summary>
    public static void Shutdown()
    {
        if (isLoaded) Native.tideover_shutdown();
    }

    /// <summary>
    /// Takes the oldest line of the edge's log, or returns null. The Unity package copies the lines
    /// to Unity's log.
    /// </summary>
    public static string ReadLog()
    {
        string problem;
        if (problems.TryDequeue(out problem)) return problem;
        if (!isLoaded) return null;
        var buffer = new byte[LineSize];
        return Native.tideover_read_log(buffer, (UIntPtr)buffer.Length) == 0 ? null : FromNative(buffer);
    }

    /// <summary>Passes on the events of the process or the engine.</summary>
    static partial void FollowHost();

    static bool Load()
    {
        if (!Native.Exists) return false;
        try
        {
            // This call does nothing but fail if the library is missing.
            Native.tideover_port(IntPtr.Zero, UIntPtr.Zero);
        }
        catch (Exception error) when (error is TypeLoadException || error is BadImageFormatException)
        {
            problems.Enqueue("WARN the game connects directly, since the native library did not load: " + error.Message);
            return false;
        }
        FollowHost();
        return true;
    }

    static byte[] ToNative(string text) => Encoding.UTF8.GetBytes(text + "\0");

    static string FromNative(byte[] buffer) => Encoding.UTF8.GetString(buffer, 0, Array.IndexOf(buffer, (byte)0));
}
