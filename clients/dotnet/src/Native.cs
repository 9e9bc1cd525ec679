using System;
using System.Runtime.InteropServices;

public static partial class Tideover
{
    /// <summary>The functions of tideover.h. Strings are UTF-8 that ends in NUL.</summary>
    static class Native
    {
#if UNITY_WEBGL && !UNITY_EDITOR
        // In a browser, the web package wraps the page's WebSocket instead. These stand in for the
        // imports, which the player could not link.
        internal static bool Exists => false;

        internal static int tideover_wrap(byte[] url, byte[] buffer, UIntPtr size) => -1;
        internal static int tideover_link_status(byte[] url, out uint microseconds) => (int)(microseconds = 0);
        internal static void tideover_use_folder(byte[] folder) { }
        internal static void tideover_pause() { }
        internal static void tideover_resume() { }
        internal static void tideover_network_changed(IntPtr edge) { }
        internal static void tideover_shutdown() { }
        internal static int tideover_read_log(byte[] buffer, UIntPtr size) => 0;
        internal static ushort tideover_port(IntPtr edge, UIntPtr listener) => 0;
#else
        // An iOS player links the library statically. The Unity package defines TIDEOVER_IOS only
        // if it holds that library, since the player would not link otherwise.
#if UNITY_IOS && TIDEOVER_IOS && !UNITY_EDITOR
        const string Library = "__Internal";
#else
        const string Library = "tideover";
#endif
        const CallingConvention C = CallingConvention.Cdecl;

        internal static bool Exists => true;

        [DllImport(Library, CallingConvention = C)]
        internal static extern int tideover_wrap(byte[] url, [Out] byte[] buffer, UIntPtr size);

        [DllImport(Library, CallingConvention = C)]
        internal static extern int tideover_link_status(byte[] url, out uint microseconds);

        [DllImport(Library, CallingConvention = C)]
        internal static extern void tideover_use_folder(byte[] folder);

        [DllImport(Library, CallingConvention = C)]
        internal static extern void tideover_pause();

        [DllImport(Library, CallingConvention = C)]
        internal static extern void tideover_resume();

        [DllImport(Library, CallingConvention = C)]
        internal static extern void tideover_network_changed(IntPtr edge);

        [DllImport(Library, CallingConvention = C)]
        internal static extern void tideover_shutdown();

        [DllImport(Library, CallingConvention = C)]
        internal static extern int tideover_read_log([Out] byte[] buffer, UIntPtr size);

        [DllImport(Library, CallingConvention = C)]
        internal static extern ushort tideover_port(IntPtr edge, UIntPtr listener);
#endif
    }
}
